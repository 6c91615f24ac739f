"""Server-sent events as they pass: where they end, and which are errors."""

import json
import re

from draftgate.messages.tenants import USAGE_COMMENT, Usage

_END = b"\n\n"
# The Responses and Anthropic routes name their events. A line break within JSON is escaped, so no
# generated text can begin a line.
_ERROR = re.compile(
    rb'^(?:event: (?:error|response\.failed)\ndata:(.*)|data: ?(\{ ?"error".*))', re.MULTILINE
)
_NUMBER = re.compile(rb'"sequence_number": ?(\d{1,18})')
_USAGE = re.compile(rb"^%s(\d+ \d+)\n\n\Z" % USAGE_COMMENT, re.MULTILINE)


class WholeEvents:
    """Cuts a stream after its last whole event, so that an error event can always follow."""

    def __init__(self) -> None:
        self.pending = bytearray()

    def feed(self, data: bytes) -> bytes:
        if not self.pending and data.endswith(_END):
            return data
        searched = max(0, len(self.pending) - 1)
        self.pending += data
        if (end := self.pending.rfind(_END, searched)) < 0:
            return b""
        whole, self.pending = self.pending, self.pending[end + len(_END) :]
        del whole[end + len(_END) :]
        return bytes(whole)


def error_status(events: bytes) -> int | None:
    """The status that the first error among these events stands for."""
    is_quiet = events.find(b"error") < 0 and events.find(b"failed") < 0
    if is_quiet or not (found := _ERROR.search(events)):
        return None
    try:
        code = json.loads(found[1] or found[2] or b"")["error"]["code"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return 500
    return code if isinstance(code, int) and 400 <= code < 600 else 500


def before_error(events: bytes) -> bytes:
    found = _ERROR.search(events)
    whole, end, _ = events[: found.start() if found else None].rpartition(_END)
    return whole + end


def last_number(events: bytes, otherwise: int) -> int:
    """Of a Responses stream. An event gives it after the objects that could hold such a key."""
    found = _NUMBER.match(events, events.rfind(b'"sequence_number"'))
    return int(found[1]) if found else otherwise


def without_usage(events: bytes) -> tuple[bytes, Usage | None]:
    found = _USAGE.search(events)
    return (events[: found.start()], Usage.parse(found[1])) if found else (events, None)
