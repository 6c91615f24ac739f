import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.config.schema import Config
from draftgate.drafters.devices import assign_devices, check_devices


def config(**models):
    models = {name: {"model": "org/model", **settings} for name, settings in models.items()}
    return Config.model_validate({"models": models})


def sharing(share, devices=(0,)):
    return {"devices": devices, "engine": {"gpu_memory_utilization": share}}


def messages(**models):
    findings = check_devices(config(**models))
    assert all(finding.level == "error" for finding in findings)
    return [str(finding) for finding in findings]


def test_a_lone_model_is_left_to_vllm():
    assert assign_devices(config(a={}), {}) == {"a": None}
    assert assign_devices(config(a={"devices": [3]}), {}) == {"a": (3,)}


def test_models_get_gpus_that_nobody_else_names():
    wide = {"drafter": {"method": "ngram", "engine": {"tensor_parallel_size": "2"}}}
    models = {
        "a": wide,
        "b": {"devices": [1]},
        "c": {"env": {"HIP_VISIBLE_DEVICES": "3"}},
        "d": {},
        "e": {"engine": {"device_ids": "4,5"}},
    }
    expected = {"a": (0, 2), "b": (1,), "c": None, "d": (6,), "e": None}
    assert assign_devices(config(**models), {}) == expected
    assert messages(**models) == []


@given(st.lists(st.integers(1, 4), min_size=2, max_size=5), st.sets(st.integers(0, 7), min_size=1))
def test_assigned_gpus_are_enough_and_never_overlap(sizes, named):
    models = {f"m{n}": {"engine": {"pipeline_parallel_size": s}} for n, s in enumerate(sizes)}
    assigned = list(assign_devices(config(**models, named={"devices": sorted(named)}), {}).values())
    assert [len(devices) for devices in assigned] == [*sizes, len(named)]
    assert len(set().union(*assigned)) == sum(sizes) + len(named)


@pytest.mark.parametrize("shares", [(0.5, 0.5), (0.1, 0.2, 0.7), (0.33, "0.56", 0.11)])
def test_shares_that_add_to_exactly_one_fit(shares):
    assert messages(**{f"m{n}": sharing(share) for n, share in enumerate(shares)}) == []


def test_shares_above_one_are_an_error_with_each_share():
    [message] = messages(a=sharing(0.6, [0, 1]), b=sharing(0.5, [1]), c=sharing(0.4))
    assert "GPU 1 add to 1.1" in message
    assert "0.6 (a) + 0.5 (b)" in message


def test_the_share_of_a_drafter_that_could_be_swapped_in_counts():
    hungry = {"method": "ngram", "engine": {"gpu_memory_utilization": 0.8}}
    a = sharing(0.4) | {"drafter": "none", "drafters": {"hungry": hungry}}
    [message] = messages(a=a, b=sharing(0.4))
    assert "add to 1.2" in message


def test_models_that_share_a_gpu_must_state_their_memory():
    stated = {"devices": [0], "engine": {"kv_cache_memory_bytes": "4G"}}
    [message] = messages(a=stated, b={"env": {"CUDA_VISIBLE_DEVICES": "0"}})
    assert message.startswith("models.b.engine: it shares GPU 0 with a")


def test_too_few_devices_are_an_error_unless_ray_finds_more():
    engine = {"tensor_parallel_size": 2, "data_parallel_size": 2}
    [message] = messages(a={"devices": [0, 1], "engine": engine})
    assert "2 named, but the model needs 4" in message
    ray = engine | {"distributed_executor_backend": "ray"}
    assert messages(a={"devices": [0, 1], "engine": ray}) == []


def test_two_ways_of_choosing_gpus_are_an_error():
    [message] = messages(a={"devices": [0], "engine": {"device_ids": [1]}})
    assert "`devices` and device_ids" in message
