import pytest

from draftgate.config.schema import Model
from draftgate.drafters.findings import Report
from draftgate.drafters.plan import plan_drafter
from draftgate.supervisor.incidents import at_start
from draftgate.supervisor.process import Fault
from draftgate.supervisor.starter import Choice, StartError
from tests.tiny import FIVE


@pytest.mark.parametrize(
    ("cause", "advice"),
    [
        ("vLLM refused its ModelConfig: max_model_len is too long", None),
        ("ValueError: No available memory for the cache blocks", "Lower max_model_len"),
        ("LocalEntryNotFoundError: outgoing traffic is disabled", "Likely cause: it is mistyped"),
        ("RuntimeError: something else", "Try `--drafter none`"),
    ],
)
def test_a_sound_drafter_is_not_blamed_for_a_failed_start(tmp_path, cause, advice):
    plan = plan_drafter("m", Model(**FIVE["eagle3"].model()), "eagle3")
    (doubts := Report("m")).unread(OSError("it is mistyped"))
    error = StartError(Fault("crash", cause), tmp_path / "log")
    incident = at_start(error, "org/m", Choice("eagle3", plan), doubts.findings)
    between = str(incident.error).splitlines()[1:-1]
    assert [advice in line for line in between] == ([True] if advice else [])
