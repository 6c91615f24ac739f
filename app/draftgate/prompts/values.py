"""Names and values in a prompt file, however they are written."""

import json
import re
import unicodedata
from functools import lru_cache
from typing import Any

Object = dict[str, Any]
# Above the most that `max_json_depth` can allow, and below what Python can write back.
MAX_DEPTH = 512


@lru_cache(maxsize=4096)
def field_name(written: str) -> str:
    """`Max Tokens`, `max-tokens` and `maxTokens` are all `max_tokens`."""
    written = unicodedata.normalize("NFKC", written)
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", written))
    return "_".join(words).lower()


def objects(value: Any) -> list[Object]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def is_chat(value: Any) -> bool:
    names = {field_name(key) for first in objects(value)[:1] for key in first}
    return names >= {"role", "content"} or ("value" in names and bool(names & {"role", "from"}))


def shallow(value: Any) -> Any:
    """The value, unless it is too deep to be sent."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (nested := [item for item in level if isinstance(item, dict | list)]):
            return value
        level = [item for one in nested for item in (one.values() if type(one) is dict else one)]
    raise RecursionError


def unquoted(value: Any, starts: tuple[str, ...] = ("[", "{")) -> Any:
    """A table's cell holds a list or an object as JSON. Helicone's has its quotes doubled."""
    if not (isinstance(value, str) and value.startswith(starts)):
        return value
    try:
        return shallow(json.loads(value.replace('""', '"') if value[:3] == '{""' else value))
    except ValueError:
        return value
