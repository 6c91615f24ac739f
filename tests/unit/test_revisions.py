"""A folder of revisions, and servers that follow it. A stand-in takes the engine's orders."""

import json
import shutil
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.config.schema import Model
from draftgate.drafters.checkpoints.checkpoint import CheckpointCache
from draftgate.drafters.checkpoints.files import Unreadable
from draftgate.drafters.plan import plan_drafter
from draftgate.drafters.revisions.folder import RevisionFolder, next_name, order
from draftgate.drafters.revisions.shape import files_of
from draftgate.drafters.revisions.state import Event, State
from draftgate.measuring.served import _without_learning
from draftgate.messages.updates import HeadReport, combined
from draftgate.supervisor.kept.updates import Updates
from draftgate.supervisor.updates.loader import Loader
from draftgate.supervisor.updates.rollout import Rollout
from draftgate.supervisor.updates.store import Store
from tests.tiny import checkpoint
from tests.tiny.revisions import publish

TARGET, HEAD = str(checkpoint("target")), CheckpointCache().open(str(checkpoint("eagle3")), {}, {})


class Engine:
    """A revision's name ends with its accepted tokens in 100 drafts. A report is a whole turn."""

    stats = SimpleNamespace(value=None)

    def __init__(self, obstacle=None):
        self.loaded, self.tried, self.obstacle = "base", set(), obstacle

    async def order_head(self, order):
        if order.verb in ("try", "serve"):
            self.loaded = order.revision
            self.tried.add(order.revision)
        accepted = int(self.loaded.replace("base", "-100").rpartition("-")[2])
        return HeadReport(
            obstacle=self.obstacle, length=3, drafts=100, accepted=accepted, finished=8
        )


async def replica(folder):
    store, engine = Store(str(folder)), Engine()
    rollout = Rollout("m", store, Loader(engine, store.folder, HEAD, TARGET), None, Counter())
    await rollout.start()
    rollout.engine = engine
    return rollout


async def look(*replicas, times=12):
    for _ in range(times):
        for each in replicas:
            await each._look(may_try=True)
    assert [each.trouble for each in replicas] == [None] * len(replicas)


def history(folder):
    return [(event.revision, event.result) for event in RevisionFolder(folder).read().history]


async def test_replicas_share_one_verdict_and_a_new_one_starts_with_the_kept_revision(tmp_path):
    busy, idle = await replica(tmp_path), await replica(tmp_path)
    publish(tmp_path, "1-150")
    await look(idle, times=1)
    await look(busy)
    await look(idle, times=1)
    late = await replica(tmp_path)
    assert {(each.serving, each.engine.loaded, each.running) for each in (busy, idle, late)} == {
        ("1-150", "1-150", None)
    }
    assert history(tmp_path) == [("1-150", "kept")]


async def test_only_the_newest_is_tried_and_none_is_tried_twice(tmp_path):
    for name in ("9-200", "10-20"):
        publish(tmp_path, name)
    await look(first := await replica(tmp_path))
    await look(second := await replica(tmp_path))
    assert (first.engine.tried, second.engine.tried) == ({"base", "10-20"}, {"base"})
    assert history(tmp_path) == [("10-20", "worse")] and first.engine.loaded == "base"


async def test_a_pin_on_one_replica_ends_the_others_trial(tmp_path):
    one, other = await replica(tmp_path), await replica(tmp_path)
    publish(tmp_path, "1-150")
    await look(other, times=1)
    assert other.engine.loaded == "1-150"
    await one.select(None, True)
    await look(one, other)
    assert other.engine.loaded == "base" and history(tmp_path) == [("base", "pinned")]
    await one.select(None, False)
    await look(one, other)
    assert one.serving == other.serving == "1-150"


async def test_going_back_lasts_until_a_new_revision_wins(tmp_path):
    publish(tmp_path, "1-150")
    await look(one := await replica(tmp_path))
    await one.select("base", None)
    await look(one)
    assert one.engine.loaded == "base"
    publish(tmp_path, "2-120")
    await look(one)
    assert one.engine.loaded == "2-120"


async def test_a_half_written_revision_is_tried_once_it_is_whole(tmp_path):
    (publish(tmp_path, "1-150") / "model.safetensors").unlink()
    await look(one := await replica(tmp_path))
    assert one.loader.failures["1-150"].tries == 1 and one.serving == "base"
    shutil.copytree(checkpoint("eagle3"), tmp_path / "1-150", dirs_exist_ok=True)
    await look(one)
    assert (one.serving, one.loader.failures) == ("1-150", {})


async def test_a_start_whose_kept_revision_is_gone_takes_the_one_before(tmp_path):
    one = await replica(tmp_path)
    for name in ("1-150", "2-200"):
        publish(tmp_path, name)
        await look(one)
    shutil.rmtree(tmp_path / "2-200")
    await look(one, other := await replica(tmp_path))
    assert (one.engine.loaded, other.engine.loaded) == ("2-200", "1-150")


@pytest.mark.parametrize("text", ["", "{", "[]", '{"serving": 7}'])
async def test_a_damaged_state_changes_nothing_that_serves(tmp_path, text):
    publish(tmp_path, "1-150")
    await look(one := await replica(tmp_path))
    (tmp_path / "state.json").write_text(text)
    await look(one)
    assert one.engine.loaded == "1-150" and history(tmp_path) == [("1-150", "kept")]


async def test_a_pin_on_the_base_outlasts_a_damaged_state(tmp_path):
    publish(tmp_path, "1-150")
    await (one := await replica(tmp_path)).select("base", True)
    (tmp_path / "state.json").write_text("{")
    await look(one)
    assert RevisionFolder(tmp_path).read().pinned


async def test_no_fallback_is_to_what_an_operator_left_and_unpinning_selects_nothing(tmp_path):
    one = await replica(tmp_path)
    for name in ("1-150", "2-200"):
        publish(tmp_path, name)
        await look(one)
    await one.select("1-150", True)
    (tmp_path / "1-150/model.safetensors").unlink()
    await (other := await replica(tmp_path)).select(None, False)
    assert (other.engine.loaded, other.store.state.serving) == ("base", "1-150")


async def test_a_newer_format_is_left_as_it_is(tmp_path):
    publish(tmp_path, "1-150")
    (tmp_path / "state.json").write_text(text := '{"format_version": 2}')
    await (one := await replica(tmp_path))._look(may_try=True)
    assert "format version 2" in one.trouble and one.engine.tried == {"base"}
    assert (tmp_path / "state.json").read_text() == text


async def test_a_verdict_that_cannot_be_written_counts_and_is_written_later(tmp_path):
    publish(tmp_path, "1-150")
    (obstacle := tmp_path / ".state.lock").mkdir()
    await look(one := await replica(tmp_path))
    assert one.serving == "1-150" and "cannot be written" in one.store.warning
    obstacle.rmdir()
    await look(one)
    assert history(tmp_path) == [("1-150", "kept")] and one.store.warning is None


def with_updates(folder, method="eagle3"):
    return Model(
        model=TARGET,
        drafter={"method": method, "model": str(checkpoint(method)), "updates": str(folder)},
    )


async def test_an_engine_that_cannot_load_in_place_says_so_at_its_start(tmp_path):
    plan, updates = (
        plan_drafter("m", with_updates(tmp_path), "eagle3", CheckpointCache()),
        Updates(),
    )
    warning = await updates.restore(Engine("the head is quantised"), "m", TARGET, plan)
    assert "does not apply" in warning and "quantised" in warning and updates.rollout is None


def test_the_check_refuses_updates_for_other_methods(tmp_path):
    plan = plan_drafter("m", with_updates(tmp_path, "dspark"), "dspark", CheckpointCache())
    assert "`updates` is for eagle3 and dflash" in plan.errors[0].message


def test_tune_measures_the_kept_revision_and_judges_none(tmp_path):
    kept = publish(tmp_path, "1")
    (tmp_path / "state.json").write_text('{"serving": "1"}')
    drafter = _without_learning(with_updates(tmp_path)).drafters["eagle3"]
    assert (drafter.model, drafter.updates) == (str(kept), None)


def test_the_ranks_counts_add_up_and_one_ranks_error_is_the_engines():
    ranks = [HeadReport(drafts=3, seconds=1, length=2), HeadReport(drafts=4, seconds=2, length=2)]
    assert combined(ranks) == HeadReport(drafts=7, seconds=2, length=2)
    assert combined([*ranks, HeadReport(error="no file")]).error == "no file"


@pytest.mark.parametrize(
    ("source", "change", "reason"),
    [
        ("dflash", None, "the method is dflash"),
        ("eagle3", lambda c, _: c.update(rms_norm_eps=0.1), "rms_norm_eps is 0.1"),
        ("eagle3", lambda c, _: c.update(rope_scaling={"factor": 8}), "RoPE's factor is 8"),
        ("wrong_width", None, "hidden_size is 258, and in the running head 128"),
        (
            "eagle3",
            lambda c, _: c.update(eagle_aux_hidden_state_layer_ids=[1, 2, 3]),
            "tapped layers",
        ),
        (
            "eagle3",
            lambda _, t: t.update({"fc.weight": t["fc.weight"][:9].clone()}),
            "fc.weight is",
        ),
    ],
)
def test_a_revision_of_another_shape_is_refused_with_the_reason(tmp_path, source, change, reason):
    with pytest.raises(Unreadable, match=reason):
        files_of(publish(tmp_path, "1", source, change), HEAD, TARGET)


def test_a_revision_for_another_target_or_with_pickled_weights_is_refused(tmp_path):
    named = {"speculators_config": {"verifier": {"name_or_path": "org/other"}}}
    with pytest.raises(Unreadable, match="trained for org/other"):
        files_of(publish(tmp_path, "1", change=lambda c, _: c.update(named)), HEAD, TARGET)
    (publish(tmp_path, "2") / "model.safetensors").rename(tmp_path / "2/pytorch_model.bin")
    with pytest.raises(Unreadable, match="no other kind is read"):
        files_of(tmp_path / "2", HEAD, TARGET)


@given(
    st.lists(st.text("09az+-T", min_size=1, max_size=6)),
    st.lists(st.integers(0, 2**32), max_size=5),
)
def test_a_new_name_sorts_after_all_the_others_whatever_the_clock_says(names, times):
    for now in times:
        name = next_name(names, now)
        assert all(order(name) > order(other) for other in names)
        names = [*names, name]


def test_pruning_keeps_the_first_the_newest_and_all_that_are_in_use(tmp_path):
    folder = RevisionFolder(tmp_path)
    for number in range(1, 21):
        (publish(tmp_path, str(number)) / ".published").write_text(str(number))
    shutil.copytree(tmp_path / "2", tmp_path / "0")  # Somebody's copy.
    (tmp_path / "0-notes").mkdir()
    with folder.changing() as state:
        state.history = [Event(revision=name, result="kept") for name in "234"]
        state.serving, state.pinned, state.trying = "6", True, "8"
    folder.prune(["10"])
    assert list(map(int, folder.names())) == [0, 1, 3, 4, 6, 8, 10, *range(16, 21)]
    assert (tmp_path / "0-notes").exists()


def test_a_folder_in_format_1_opens_whole():
    stored = {
        "format_version": 1,
        "serving": "20261230T070000Z",
        "pinned": False,
        "trying": None,
        "judged": ["20261230T070000Z"],
        "history": [
            {
                "time": 1798614000.0,
                "revision": "20261230T070000Z",
                "result": "kept",
                "against": "base",
            }
            | {"old_accepted": 0.4, "new_accepted": 1.5, "length": 3, "pairs": 4}
        ],
        "trained_until": 1798613000.0,
        "prompts_digest": None,
    }
    assert State.model_validate_json(json.dumps(stored)).model_dump() == stored
