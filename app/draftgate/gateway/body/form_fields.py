"""The few fields of a multipart body that the gateway reads."""

import contextlib

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from draftgate.gateway.body.json_fields import Peek
from draftgate.gateway.errors import ApiError

MOST_PARTS = 1000
_LONGEST_VALUE = 1024


class _Fields:
    def __init__(self) -> None:
        self.values: dict[bytes, bytes] = {}
        self.ended = False
        self._parts, self._name, self._header = 0, b"", b""

    def on_part_begin(self) -> None:
        self._parts, self._name = self._parts + 1, b""
        if self._parts > MOST_PARTS:
            message = f"The form has more than {MOST_PARTS} parts. Send one file a request."
            raise ApiError(400, "too_many_values", message)

    def on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def on_header_end(self) -> None:
        kind, options = parse_options_header(self._header)
        self._header = b""
        if kind == b"form-data":
            self._name = options.get(b"name", b"")
            self.values[self._name] = b""

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        if self._name in (b"model", b"n") and len(self.values[self._name]) < _LONGEST_VALUE:
            self.values[self._name] += data[start : min(end, start + _LONGEST_VALUE)]

    def on_end(self) -> None:
        self.ended = True


def peek_at_form(body: bytes, content_type: bytes) -> Peek:
    kind, options = parse_options_header(content_type)
    fields = _Fields()
    if kind.lower() == b"multipart/form-data" and (boundary := options.get(b"boundary")):
        with contextlib.suppress(FormParserError):
            MultipartParser(
                boundary,
                {
                    "on_part_begin": fields.on_part_begin,
                    "on_header_value": fields.on_header_value,
                    "on_header_end": fields.on_header_end,
                    "on_part_data": fields.on_part_data,
                    "on_end": fields.on_end,
                },
            ).write(body)
    if not fields.ended:
        message = "This route takes multipart/form-data, as from `curl -F file=@speech.wav`."
        raise ApiError(400, "invalid_form", message)
    model, n = (fields.values.get(name, b"").decode(errors="replace") for name in (b"model", b"n"))
    return Peek(model or None, n)
