"""Fuzz targets for our own parsers. Run them with `make fuzz`.

A target is a module with `SEEDS`, `WORDS` and `check(data, folder)`, which raises on a finding and
writes only in `folder`. Only `__main__` needs atheris, so tests can replay any input.
"""

import re

TARGETS = ("body", "events", "flags", "prompts", "captured", "headers")
_TIMES = {b"1": 30, b"2": 300, b"3": 700, b"4": 5000}
STRETCHES = [b"~%b%b~" % (n, unit) for n in _TIMES for unit in (b"[", b"]", b"9", b" ", b"}")]


def stretch(data: bytes) -> bytes:
    """`~2ab~` is `ab` 300 times. Mutation alone seldom reaches a limit on depth or digits."""
    return re.sub(rb"~([1-4])([^~]{1,12})~", lambda run: run[2] * _TIMES[run[1]], data, count=4)


def assert_ours(error: BaseException) -> None:
    """An error of ours that only passes on Python's words names no remedy."""
    message = str(error)
    for words in ("set_int_max_str_digits", "maximum recursion depth", "codec can't"):
        assert words not in message, message[:300]
