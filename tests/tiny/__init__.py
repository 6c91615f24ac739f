"""Tiny checkpoints that real vLLM loads, whose output and acceptance are known exactly.

`checkpoint(name)` gives a folder, built on first use:

- `target` (Qwen3) continues the alphabet from the prompt's last byte and never stops by itself.
  Under a JSON schema it ends as soon as it can, except in a string with no `maxLength`.
- `draft_model`, `eagle3`, `dflash` and `dspark` draft for it, and are right most of the time.
- `far_eagle3` drafts as `eagle3` does, but from what its cache holds ten alphabets back.
- `useless` is an EAGLE-3 head that fits it and is always wrong; `wrong_width` is one too wide.
- `mtp_target` (with its own MTP layer) and `gemma4_target` (drafted for by `gemma4_assistant`)
  write the same text as `target`.
- `soft_target` samples a, b or c with the probabilities in `SOFT_TABLE`.
"""

from .oracle import (
    ALPHABET,
    CHAT_PROMPT_END,
    SOFT_TABLE,
    Counts,
    expected_counts,
    greedy_text,
    soft_probabilities,
)
from .pairs import ENGINE, FIVE, INTERPRETER, Pair
from .store import checkpoint

__all__ = [
    "ALPHABET",
    "CHAT_PROMPT_END",
    "ENGINE",
    "FIVE",
    "INTERPRETER",
    "SOFT_TABLE",
    "Counts",
    "Pair",
    "checkpoint",
    "expected_counts",
    "greedy_text",
    "soft_probabilities",
]
