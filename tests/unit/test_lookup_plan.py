"""What `check` makes of a drafter's lookup, and what a `prediction` may be."""

import pytest

from draftgate.engine.lookup.predictions import MOST_CHARACTERS, text_of
from tests.unit.checkpoints import DFLASH, EAGLE3, only, plan_pair, said


@pytest.mark.parametrize(
    ("draft", "settings", "wanted", "length"),
    [
        (EAGLE3, {}, None, 15),
        (EAGLE3, {"lookup_length": 10}, None, 10),
        (EAGLE3, {"lookup_length": 0}, None, 0),
        (EAGLE3, {"candidate_lengths": [0, 16]}, None, 0),
        (EAGLE3, {"lookup": False}, False, 0),
        (EAGLE3, {"num_speculative_tokens": 3}, False, 0),
        (EAGLE3, {"num_speculative_tokens": 3, "lookup": True}, True, 0),
        (DFLASH, {}, None, 0),
    ],
)
def test_lookup_comes_with_auto_and_goes_further_only_than_a_head_that_drafts_by_steps(
    tmp_path, draft, settings, wanted, length
):
    result = plan_pair(tmp_path, draft, **settings)
    speculation = result.speculation
    assert not result.errors and speculation.no_copies is None
    assert (speculation.lookup, speculation.lookup_length) == (wanted, length)


@pytest.mark.parametrize(
    "settings", [{"draft_sample_method": "probabilistic"}, {"rejection_sample_method": "synthetic"}]
)
def test_it_is_off_where_verifying_depends_on_the_drafter(tmp_path, settings):
    speculation = plan_pair(tmp_path, EAGLE3, **settings).speculation
    assert next(iter(settings)) in speculation.no_copies and not speculation.lookup_length


def test_a_length_that_would_widen_a_block_is_refused_with_the_remedy(tmp_path):
    [error] = said(plan_pair(tmp_path, DFLASH, lookup_length=31), "error")
    assert "Remove `lookup_length`" in error


@pytest.mark.parametrize(
    ("engine", "level", "amount"),
    [
        ({"max_model_len": "8K", "max_num_seqs": 4096}, "note", "128 MiB"),
        ({"max_model_len": 2**20}, "warning", "4.0 GiB"),
    ],
)
def test_check_counts_four_bytes_for_each_token_of_a_full_batch(tmp_path, engine, level, amount):
    head = EAGLE3 | {"max_position_embeddings": 8192}
    found = said(plan_pair(tmp_path, head, engine=engine), level)
    assert any("lookup keeps" in each and amount in each for each in found), found
    without = plan_pair(tmp_path, head, engine=engine, lookup=False)
    assert not any("lookup keeps" in each for each in said(without, level))


def test_settings_that_will_not_be_followed_are_named(tmp_path):
    blocked = plan_pair(tmp_path, EAGLE3, lookup=True, draft_sample_method="probabilistic")
    assert any("`lookup` does not apply" in each for each in said(blocked, "warning"))
    short = plan_pair(tmp_path, EAGLE3, lookup_length=2)
    assert any("shorten `candidate_lengths`" in each for each in said(short, "note"))


def test_a_length_with_no_lookup_to_use_it_is_a_warning(tmp_path):
    assert "no effect" in only(
        plan_pair(tmp_path, EAGLE3, lookup=False, lookup_length=9), "warning"
    )


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ("", ""),
        ("a\ud800b", "ab"),
        ([{"type": "text", "text": "a\r\n"}, {"type": "text", "text": "b"}], "a\r\nb"),
    ],
)
def test_a_prediction_is_a_string_or_parts(content, text):
    assert text_of({"type": "content", "content": content}) == text


@pytest.mark.parametrize(
    "given",
    [
        "text",
        {"content": "a"},
        {"type": "content"},
        {"type": "content", "content": [1, 2]},
        {"type": "content", "content": [{"type": "image_url", "text": "a"}]},
    ],
)
def test_any_other_is_refused_with_the_right_shape(given):
    with pytest.raises(ValueError, match="must be"):
        text_of(given)


def test_its_parts_count_together_towards_the_limit():
    half = {"type": "text", "text": "a" * (MOST_CHARACTERS // 2)}
    assert len(text_of({"type": "content", "content": [half] * 2})) == MOST_CHARACTERS
    with pytest.raises(ValueError, match="has 1,500,000 characters, and may have 1,000,000"):
        text_of({"type": "content", "content": [half] * 3})
