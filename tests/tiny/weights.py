"""The matrices that the tiny checkpoints are made of.

A hidden state holds a one-hot place in the alphabet and one constant. Layers with zero weights
pass it on unchanged, so a model is its embedding, its head and at most one working attention head.
"""

import numpy as np

from .oracle import CYCLE, guess, letter, place, soft_probabilities
from .tokenizer import EOS, VOCABULARY

HIDDEN = 128
HEADS = 2
HEAD_SIZE = 64
INTERMEDIATE = 64
ROPE_THETA = 10_000.0

CONSTANT = CYCLE  # the dimension after the one-hot ones
LEVEL = 8.0  # two dimensions at this level have an RMS of 1, which RMSNorm leaves alone
MARGIN = 40.0  # in logits: a sampled token is the greedy one at any usual temperature
OVERRIDE = 20.0  # how far an attention head's output outweighs the residual stream


def embedding(hidden=HIDDEN):
    table = np.zeros((VOCABULARY, hidden))
    for token in range(VOCABULARY):
        table[token, [place(token), CONSTANT]] = LEVEL
    return table


def head(drafter=None, hidden=HIDDEN):
    """Scores the next letter, or the drafter's guess at it."""
    logits = np.zeros((VOCABULARY, hidden))
    for index in range(CYCLE):
        following = guess(drafter, index + 1) if drafter else index + 1
        logits[ord(letter(following)), index] = MARGIN
    # Where a grammar forbids that letter, prefer the tokens that bring JSON to an end.
    for rank, token in enumerate([*b'1:,{]}"', EOS], start=1):
        logits[token, CONSTANT] = rank
    logits[list(b" \t\r\n"), CONSTANT] = -MARGIN
    return logits / LEVEL


def soft_head():
    logits = np.zeros((VOCABULARY, HIDDEN))
    logits[:, :CYCLE] = -MARGIN
    for index in range(CYCLE):
        for following, probability in soft_probabilities(letter(index)).items():
            logits[ord(following), index] = np.log(probability)
    return logits / LEVEL


def shift(steps, drafter=None):
    """Moves a place `steps` on, erring so that the target's head gives the drafter's guess."""
    matrix = np.zeros((HIDDEN, HIDDEN))
    for index in range(CYCLE):
        moved = guess(drafter, index + steps + 1) - 1 if drafter else index + steps
        matrix[moved % CYCLE, index] = 1
    return matrix


def norms(*names, size=HIDDEN):
    return {f"{name}.weight": np.ones(size) for name in names}


def idle_layer(hidden=HIDDEN, reads=None):
    """A Llama layer that changes nothing. Its attention takes inputs of width `reads`."""
    width = HEADS * HEAD_SIZE
    return {
        **{f"self_attn.{x}_proj.weight": np.zeros((width, reads or hidden)) for x in "qkv"},
        "self_attn.o_proj.weight": np.zeros((hidden, width)),
        "mlp.gate_proj.weight": np.zeros((INTERMEDIATE, hidden)),
        "mlp.up_proj.weight": np.zeros((INTERMEDIATE, hidden)),
        "mlp.down_proj.weight": np.zeros((hidden, INTERMEDIATE)),
        **norms("input_layernorm", "post_attention_layernorm", size=hidden),
    }


def qwen2_layer():
    biases = {f"self_attn.{x}_proj.bias": np.zeros(HEADS * HEAD_SIZE) for x in "qkv"}
    return idle_layer() | biases


def qwen3_layer():
    return idle_layer() | norms("self_attn.q_norm", "self_attn.k_norm", size=HEAD_SIZE)


def gemma4_layer():
    extra = norms("pre_feedforward_layernorm", "post_feedforward_layernorm")
    return qwen3_layer() | extra | {"layer_scalar": np.ones(1)}


def look_back(layer, distance, table, value_offset=0):
    """Makes the layer's first head fetch the place `distance` tokens back, through `table`.

    Keys and queries are constants. The query is turned back by the angles that the rotary
    embedding adds over that distance, so the score peaks exactly there.
    """
    half = HEAD_SIZE // 2
    angles = -distance * ROPE_THETA ** (-np.arange(half) / half)
    sharpness = 200.0  # the nearest other token scores about 25 lower
    query = np.concatenate([np.cos(angles), np.sin(angles)])
    layer["self_attn.q_proj.weight"][:HEAD_SIZE, CONSTANT] = query * sharpness / LEVEL
    layer["self_attn.k_proj.weight"][:half, CONSTANT] = 1 / LEVEL
    if "self_attn.q_norm.weight" in layer:  # the norm undoes the projection's scale
        layer["self_attn.q_norm.weight"] *= sharpness / 2
    values = slice(value_offset, value_offset + CYCLE)
    layer["self_attn.v_proj.weight"][:CYCLE, values] = np.eye(CYCLE)
    layer["self_attn.o_proj.weight"][:CYCLE, :CYCLE] = OVERRIDE * table[:CYCLE, :CYCLE]
    return layer


def under(prefix, tensors):
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}
