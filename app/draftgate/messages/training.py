"""What `train` tells the engine that gives hidden states and the trainer, and what comes back."""

from typing import Literal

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


class Job(BaseModel):
    method: Method
    target: str
    hub_options: dict[str, str]
    trust_remote_code: bool
    taps: list[int]
    start: str | None
    """The head to continue."""
    devices: list[int] | None
    seconds: float
    passes: int | None = None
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


class Learning(BaseModel):
    device: str = ""
    samples: int = 0
    answer_tokens: int = 0
    steps_per_pass: int = 1
    step: int = 0
    seconds: float = 0
    progress: float = 0
    """From 0 to 1, by the time or by the steps, whichever ends first."""
    curve: list[Validation] = []

    @property
    def best(self) -> Validation:
        return max(self.curve, key=lambda point: (point.accepted_length, -point.loss))


PROGRESS_FILE, HEAD_FOLDER = "progress.json", "head"
"""In the trainer's folder. The head appears, whole, when the training has ended."""
