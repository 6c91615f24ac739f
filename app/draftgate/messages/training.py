"""What `train` tells the engine that gives hidden states and the trainer, and what comes back."""

from typing import Any, Literal

from pydantic import BaseModel

SAMPLE = "sample"
"""The request for sample 7 has `sample-7-` in its id."""
Outcome = Literal["safetensors", "empty", "unsound", "full"]
"""The suffix of the file, named after its number, that the engine leaves for a sample."""
Method = Literal["eagle3", "dflash"]


class Extraction(BaseModel):
    folder: str
    columns: list[int]
    """Which of the extracted layers to store, in the trainer's order."""
    window: int
    """The most tokens to store of a request, counted from its end."""
    room: int
    """Bytes, for each data-parallel rank."""
    prompts: int
    """Samples from this number on are probes, which take none of the room."""
    layers: str
    """The folder for `LAYERS_FILE`."""


LAYERS_FILE = "model.safetensors"
"""The target's embeddings, final norm and output layer, as vLLM computes with them."""
EMBEDDINGS, NORM, OUTPUT = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
PROBES_FILE, SCALE_FILE = "probes.json", "scale.json"
"""Beside it. The scale of the target's logits appears once the trainer has matched them."""


class Probe(BaseModel):
    """An answer by which the trainer's logits are checked."""

    sample: str
    """The file of its hidden states."""
    top_logprobs: list[dict[int, float]]


class Job(BaseModel):
    method: Method
    target: str
    layout: dict[str, Any]
    """The config of a plain Llama that stands for the target."""
    layers: str
    """The folder of `LAYERS_FILE`."""
    taps: list[int]
    start: str | None
    """The head to continue."""
    hub_token: str | None = None
    devices: list[int] | None
    seconds: float
    passes: int | None = None
    is_revision: bool = False
    """Whether it is one of a series, whose vocabulary follows the traffic."""
    plain_kernels: bool = False
    """On a GPU, PyTorch's own in place of those that Triton compiles."""
    samples: str
    """The folder of `Extraction`."""
    folder: str
    """The trainer's own."""


class Validation(BaseModel):
    """The head at one moment, on the samples kept from its training."""

    step: int
    seconds: float
    loss: float
    accepted_length: float
    positions: list[float]
    """The share of right guesses at each position."""
    seen_length: float | None = None
    """At the last check, the accepted length on samples that it has learned from."""


FEWEST_STEPS = 1000
"""With fewer, a head has not had its chance."""


class Learning(BaseModel):
    device: str = ""
    samples: int = 0
    answer_tokens: int = 0
    known_share: float = 1
    """Of the tokens in unseen answers, those that the head's vocabulary holds."""
    steps_per_pass: int = 1
    step: int = 0
    seconds: float = 0
    progress: float = 0
    """From 0 to 1, by the time or by the steps, whichever ends first."""
    curve: list[Validation] = []

    @property
    def best(self) -> Validation:
        return max(self.curve, key=lambda point: (point.accepted_length, -point.loss))


PROGRESS_FILE, HEAD_FOLDER, GIVEN_FOLDER = "progress.json", "head", "given"
"""In the trainer's folder. The head appears, whole, when the training has ended."""


def validation_count(samples: int) -> int:
    """So many of the first samples are kept from training, to check the head on."""
    return min(max(round(0.05 * samples), 4), 400)
