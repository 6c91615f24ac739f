"""Each supported vLLM has what draftgate patches, reads and knows of it. No engine starts."""

import subprocess
import sys

import pytest

from draftgate.config.vllm.facts import FOLDER
from draftgate.config.vllm.versions import SUPPORTED
from draftgate.engine.patches.table import PATCHES
from tests.harness import ROOT, environment, probe
from tests.harness.queue import on
from tests.tiny import INTERPRETER

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.slow,
    pytest.mark.every_vllm,
    pytest.mark.parametrize("vllm", [on(v, v) for v in SUPPORTED], indirect=True),
]


@pytest.fixture(scope="module")
def found(vllm):
    found = probe("contract_probe", vllm, TORCHDYNAMO_DISABLE="1")
    assert found["version"].startswith(vllm.release)
    return found


def test_each_patch_applies_where_it_is_expected_and_nowhere_else(found, vllm):
    hooked = [p for p in PATCHES if p.on_import and p.module.startswith("vllm.")]
    wanted = {p.name: "applied" if vllm.name in p.versions else "not needed" for p in hooked}
    assert {name: found["states"][name] for name in wanted} == wanted
    assert found["warnings"] == []


def test_each_patch_names_a_module_that_is_there(found, vllm):
    expected = {p.name for p in PATCHES if p.module.startswith("vllm.") and vllm.name in p.versions}
    assert expected - set(found["present"]) == set()


def test_every_private_name_that_we_read_is_there(found):
    assert found["missing"] == []
    assert found["made up"] == ["v1.request:Request.no_such_name", "moved"]


def test_a_captured_response_request_becomes_a_chat_request_with_its_effort(found):
    chat, refused = found["responses"]
    assert (chat["messages"], chat["reasoning_effort"]) == (
        [{"role": "user", "content": "Hi"}],
        "low",
    )
    assert refused is None


def test_turning_flash_late_interaction_off_reaches_the_engine(found):
    assert found["late interaction"] is False


def test_a_workers_report_is_attached_to_a_wrapped_output_too(found):
    assert found["wrapped"]


def test_one_working_rank_does_not_hide_another_that_hangs(found):
    assert found["progress"] == [1, 1, 1, 2]


def test_a_cpu_that_needs_no_triton_is_not_refused(found):
    assert found["arm"] is None


def test_the_facts_are_those_of_this_vllm(tmp_path, vllm):
    command = [sys.executable, "-m", "scripts.vllm_facts", "--folder", tmp_path]
    subprocess.run(command, env=environment(vllm, **INTERPRETER), cwd=ROOT, check=True)
    [fresh] = tmp_path.iterdir()
    assert fresh.name == f"{vllm.name}.json"
    assert fresh.read_text() == (FOLDER / fresh.name).read_text(), "run `make facts`"
