"""The five learned methods, each with a target that it fits."""

from dataclasses import dataclass, field

from tests.harness.mode import AS_ON_A_GPU, ON_A_GPU

from .store import checkpoint

INTERPRETER = {} if ON_A_GPU else {"DRAFTGATE_TRITON_INTERPRETER": "1"}
ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # at this size, more threads only wait for each other

# vLLM options under which a tiny model starts quickly and takes little memory.
ENGINE = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 1024,
    "max_num_seqs": 16,
    "max_num_batched_tokens": 1024,
    "kv_cache_memory_bytes": 2**28,
}
if AS_ON_A_GPU:  # As its users run it. vLLM turns async scheduling on by itself there.
    ENGINE |= {"dtype": "bfloat16", "enforce_eager": not ON_A_GPU}
if ON_A_GPU:
    ENGINE["gpu_memory_utilization"] = 0.2  # Or it would want nearly all of the GPU free.


@dataclass(frozen=True)
class Pair:
    """Names of checkpoints. `method` is also the drafter's name in the oracle."""

    method: str
    target: str
    draft: str | None = None
    env: dict[str, str] = field(default_factory=dict)

    def drafter(self, **settings):
        """The drafter, as a draftgate config writes it."""
        model = {"model": str(checkpoint(self.draft))} if self.draft else {}
        return {"method": self.method, **model, **settings}

    def model(self, **settings):
        """An entry of a draftgate config's `models`, with `settings` added to its drafter."""
        return {
            "model": str(checkpoint(self.target)),
            "drafter": self.drafter(**settings),
            "engine": dict(ENGINE),
            "env": ONE_THREAD | self.env,
        }


FIVE = {
    pair.method: pair
    for pair in [
        Pair("mtp", "mtp_target"),
        Pair("gemma4_mtp", "gemma4_target", "gemma4_assistant"),
        Pair("eagle3", "target", "eagle3"),
        Pair("dflash", "target", "dflash"),
        Pair("dspark", "target", "dspark", INTERPRETER),
    ]
}
