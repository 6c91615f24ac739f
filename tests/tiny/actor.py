"""A tiny model that answers every chat with one script, and any other prompt with letters.

The script reasons, speaks and calls a tool. The letters come from random weights, so that they
depend on the whole context, and a penalty, a seed or a schema changes them.
"""

import numpy as np
from tokenizers import AddedToken, Tokenizer

from . import tokenizer
from . import weights as w
from .models import config, decoder
from .store import write

REASONING, SPEECH, ARGUMENTS = "Let me look it up.", "Café now: one moment.", {"city": "Port Louis"}
SCRIPT = [
    *("<think>", "Let", " me", " look", " it", " up.", "</think>"),
    *("Caf", 0xC3, 0xA9, " now:", " one", " moment."),
    *("<tool_call>", '\n{"name":', ' "wea', 'ther",', ' "arguments":', ' {"city":', ' "Po'),
    *("rt L", 'ouis"', "}}\n", "</tool_call>"),
]
"""A number is one byte of a character."""
TOKENS = len(SCRIPT) + 1
_LETTERS = list(b'abcdefghijkl"],')


def build(folder, seed=0):
    pieces = [piece for piece in SCRIPT if isinstance(piece, str)]
    size, dice = tokenizer.VOCABULARY + len(pieces), np.random.default_rng(seed)
    ids = [p if isinstance(p, int) else tokenizer.VOCABULARY + pieces.index(p) for p in SCRIPT]
    # Each token of the script has a dimension of its own, which no layer writes to.
    own = len(ids) + 1
    embedding, head = dice.normal(size=(size, w.HIDDEN)), np.zeros((size, w.HIDDEN))
    embedding[:, :own] = 0
    head[_LETTERS, own:] = dice.normal(0, 0.15, (len(_LETTERS), w.HIDDEN - own))
    embedding[:, own], head[_LETTERS, own] = 3, 8
    for dimension, (token, following) in enumerate(
        zip([10, *ids], [*ids, tokenizer.EOS], strict=True)
    ):
        embedding[token, dimension], head[following, dimension] = 30, 10
    layer = {
        name: tensor if tensor.ndim == 1 else dice.normal(0, 0.1, tensor.shape)
        for name, tensor in w.qwen3_layer().items()
    }
    for name in ("self_attn.o_proj.weight", "mlp.down_proj.weight"):
        layer[name][: own + 1] = 0
    tensors = decoder(layer, 2, head) | {"model.embed_tokens.weight": embedding}
    write(folder, config("Qwen3ForCausalLM", "qwen3", 2, vocab_size=size), tensors)
    spelling = Tokenizer.from_file(file := str(folder / "tokenizer.json"))
    spelling.add_tokens([AddedToken(piece, normalized=False) for piece in pieces])
    spelling.save(file)
    return folder
