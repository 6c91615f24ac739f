"""Whether this run is `make test-gpu`'s, which says so in a variable."""

import os

from draftgate.config.vllm.versions import NEWEST, Version
from draftgate.host import installed

VARIABLE = "TEST_GPU"
ON_A_GPU = os.environ.get(VARIABLE) == "real"
AS_ON_A_GPU = VARIABLE in os.environ
"""True in a rehearsal too, where the newest vLLM runs on the CPU with what it can of that."""
GPU_VLLM = (Version(installed.vllm_version()) if ON_A_GPU else NEWEST) if AS_ON_A_GPU else None
