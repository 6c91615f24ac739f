"""An engine's lines on our standard error, each with its model's name."""

import contextlib
import json
import re
import sys

_LONGEST_LINE = 2**20
_COLOUR = r"(?:\x1b\[[\d;]*m)*"
# vLLM puts its process's name even before a line of JSON.
_JSON_LINE = re.compile(rf"(?:{_COLOUR}\((\w+) pid=\d+\){_COLOUR} )?(\{{.*\}})")


def is_wanted(setting: str) -> bool:
    return setting == "stderr" or (setting == "auto" and not (sys.stderr and sys.stderr.isatty()))


class Echo:
    def __init__(self, model: str) -> None:
        self._model = model
        self._pending = b""

    def feed(self, data: bytes) -> None:
        """Empty data ends the last line."""
        *lines, self._pending = (self._pending + data).split(b"\n")
        if not data or len(self._pending) > _LONGEST_LINE:
            lines, self._pending = [*lines, self._pending], b""
        # Of a progress bar, only the last state.
        texts = (line.rstrip().rpartition(b"\r")[2].decode(errors="replace") for line in lines)
        print("".join(f"{self._named(text)}\n" for text in texts if text), end="", file=sys.stderr)

    def _named(self, line: str) -> str:
        if found := _JSON_LINE.fullmatch(line):
            with contextlib.suppress(ValueError, RecursionError):
                origin = {"process_name": found[1]} if found[1] else {}
                return json.dumps({**origin, **json.loads(found[2]), "model_name": self._model})
        return f"[{self._model}] {line}"
