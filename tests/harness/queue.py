"""A pytest plugin: which vLLM each test runs on, and the order of the one queue of files."""

import pytest

from draftgate.config.vllm.versions import NEWEST, OLDEST
from tests.harness.mode import AS_ON_A_GPU, GPU_VLLM

# The longest go first, so that the workers finish together.
_FIRST = (
    *("test_drafters", "test_image", "test_train", "test_package", "test_shared_prefix"),
    *("real/", "deploy/", "faults/", ""),
)


def on(version, *values, name="", marks=()):
    """A parameter set that runs on that vLLM. One that needs a rig is marked so."""
    marks = [*marks, pytest.mark.rig] if version not in (OLDEST, GPU_VLLM) else marks
    return pytest.param(*values, id="-".join(filter(None, [name, version.name])), marks=marks)


@pytest.fixture(scope="module")
def vllm(request):
    """The oldest. A test that is marked `latest` also runs on the newest."""
    return request.param


def pytest_generate_tests(metafunc):
    own = (mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "vllm" in metafunc.fixturenames and "vllm" not in own:
        versions = [GPU_VLLM] if AS_ON_A_GPU else [OLDEST, NEWEST]
        metafunc.parametrize("vllm", [on(v, v) for v in versions], indirect=True)


def _is_wanted(item):
    if AS_ON_A_GPU or item.get_closest_marker("every_vllm") or "vllm" not in _parameters(item):
        return True
    if _parameters(item)["vllm"] == OLDEST:
        return not item.get_closest_marker("latest_only")
    return any(map(item.get_closest_marker, ("latest", "latest_only")))


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """Tests stay in the order of their file, but those that share an engine come together."""
    written = {item: number for number, item in enumerate(items)}
    items[:] = filter(_is_wanted, items)
    yield
    items.sort(key=written.get)
    groups = {}

    def place(item):
        file = item.nodeid.partition("::")[0]
        engine = repr([_parameters(item).get(name) for name in ("vllm", "served")])
        rank = next(rank for rank, part in enumerate(_FIRST) if part in file)
        return rank, file, groups.setdefault((file, engine), len(groups))

    items.sort(key=place)
