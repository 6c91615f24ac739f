"""Names and values in a prompt file, however they are written. Faults are raised as ValueError."""

import json
import re
import unicodedata
from functools import lru_cache
from typing import Any

# Above the most that `max_json_depth` can allow, and below what Python can write back.
MAX_DEPTH = 512
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep. Mend or remove it"


@lru_cache(maxsize=4096)
def field_name(written: str) -> str:
    """`Max Tokens`, `max-tokens` and `maxTokens` are all `max_tokens`."""
    written = unicodedata.normalize("NFKC", written)
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", written))
    return "_".join(words).lower()


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (nested := [item for item in level if isinstance(item, (dict, list))]):
            return False
        level = [
            item for each in nested for item in (each.values() if isinstance(each, dict) else each)
        ]
    return True


def unquoted(value: Any) -> Any:
    """A table's cell holds a list or an object as JSON."""
    if not (isinstance(value, str) and value.startswith(("[", "{"))):
        return value
    try:
        parsed = json.loads(value)
    except ValueError:
        return value
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    if is_too_deep(parsed):
        raise ValueError(TOO_DEEP)
    return parsed
