"""Gets two facts out of vLLM's inner processes that it would keep there."""

import functools
import logging
import multiprocessing
from types import ModuleType
from typing import Any

from draftgate.engine.patches.apply import apply


def send_acceptance_early(module: ModuleType) -> None:
    """vLLM's scheduler sends it with a request's last tokens, and knows no stop strings."""
    update = module.Scheduler.update_from_output

    @functools.wraps(update)
    def update_from_output(self: Any, *args: Any, **kwargs: Any) -> Any:
        by_client = update(self, *args, **kwargs)
        apply("stop_metrics", _add_acceptance, self, by_client)
        return by_client

    module.Scheduler.update_from_output = update_from_output


def _add_acceptance(scheduler: Any, by_client: dict[int, Any]) -> bool:
    if scheduler.spec_decode_metrics_level != "none":
        for output in (each for batch in by_client.values() for each in batch.outputs):
            request = scheduler.requests.get(output.request_id)
            if request and request.sampling_params and request.sampling_params.stop:
                output.spec_decode_metrics = request.spec_decode_metrics
    return False  # It is on record already.


def report_logged_errors() -> None:
    """EngineCore and the workers log what kills them, and do not tell their parent."""
    make_record = logging.getLogRecordFactory()

    def make_and_report(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        is_error = (record.levelno or 0) >= logging.ERROR and record.exc_info
        # The first process logs the errors of requests, and reports its own failure itself.
        if is_error and multiprocessing.parent_process():
            apply("error_reports", _report, record)
        return record

    logging.setLogRecordFactory(make_and_report)


def _report(record: logging.LogRecord) -> None:
    from draftgate.engine import failures  # Too heavy for every interpreter.

    if record.exc_info and (error := record.exc_info[1]):
        failures.report_error(error)
