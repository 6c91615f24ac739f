"""Keeps a request's acceptance figures in an answer that a stop string ends.

vLLM's scheduler sends them with a request's last tokens, but stop strings are matched later.
"""

import functools
from types import ModuleType
from typing import Any

MODULE = "vllm.v1.core.sched.scheduler"


def send_early(module: ModuleType) -> None:
    update = module.Scheduler.update_from_output

    @functools.wraps(update)
    def update_from_output(self: Any, *args: Any, **kwargs: Any) -> Any:
        by_client = update(self, *args, **kwargs)
        if getattr(self, "spec_decode_metrics_level", "none") != "none":
            for output in (each for batch in by_client.values() for each in batch.outputs):
                request = self.requests.get(output.request_id)
                if request and request.sampling_params and request.sampling_params.stop:
                    output.spec_decode_metrics = request.spec_decode_metrics
        return by_client

    module.Scheduler.update_from_output = update_from_output
