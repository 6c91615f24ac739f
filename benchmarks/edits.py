"""Edits of real code, from Python's own library: a parameter is renamed throughout a function.

A model of 135M follows no such instruction by itself. So its answer is begun for it, with the new
signature, and it has to carry the name through the body.
"""

import inspect
import pkgutil
import re
from typing import NamedTuple

FENCE = "```"
_RENAMES = (
    "shlex:quote s word",
    "filecmp:_do_cmp f1 first",
    "copy:_deepcopy_list memo seen",
    "colorsys:_v hue angle",
    "quopri:needsquoting c byte",
    "traceback:_safe_string value item",
    "shutil:_destinsrc src source",
    "copy:_deepcopy_dict memo seen",
    "email.utils:unquote str text",
)
"""Those of some fifty that SmolLM2-135M carries out exactly, on Python 3.11's code."""


class Edit(NamedTuple):
    body: dict
    """Of a chat request."""
    right: str
    """The rest of the function, once edited."""

    def is_done(self, answer: str) -> bool:
        return answer.strip() == self.right.strip()


def edit(function: str, old: str, new: str) -> Edit:
    code = inspect.getsource(pkgutil.resolve_name(function))
    signature, rest = re.sub(rf"(?<![.\w]){old}\b", new, code).split("\n", 1)
    asked = f"{FENCE}python\n{code}{FENCE}\nRename `{old}` to `{new}`. Keep everything else."
    messages = [
        {"role": "user", "content": asked},
        {"role": "assistant", "content": f"{FENCE}python\n{signature}"},
    ]
    begun = {"continue_final_message": True, "add_generation_prompt": False}
    return Edit({"messages": messages, **begun, "stop": [FENCE], "max_tokens": 256}, rest)


EDITS = [edit(*rename.split()) for rename in _RENAMES]
