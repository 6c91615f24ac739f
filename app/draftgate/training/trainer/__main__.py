"""`python -m draftgate.training.trainer rehearse|check|train JOB.json`."""

import os
import sys
from pathlib import Path

from draftgate.host import cpu, installed
from draftgate.messages.training import Job

if __name__ == "__main__":
    installed.hide_mismatched_add_ons()
    # Before torch reads them.
    os.environ.setdefault("OMP_NUM_THREADS", str(cpu.usable_cores()))
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    verb, file = sys.argv[1:]
    job = Job.model_validate_json(Path(file).read_bytes())
    if verb == "check":  # It does without speculators, which is slow to import.
        from draftgate.training.trainer import target

        target.check_logits(job)
    else:
        from draftgate.training.trainer import launch

        (launch.rehearse if verb == "rehearse" else launch.train)(job)
