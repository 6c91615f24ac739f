import json
import tracemalloc
from math import inf

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.config.schema import Server
from draftgate.gateway.body import json_limits
from draftgate.gateway.body.read import inspect
from draftgate.gateway.relay.routing import with_model

texts = st.text('[]{},:"\\a\n', max_size=6)
values = st.recursive(
    texts | st.integers(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
)


def depth(value):
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(depth, value), default=0) if isinstance(value, list) else 0


@given(values, st.integers(0, 5), st.integers(1, 20))
def test_depth_is_that_of_the_parsed_value_however_the_text_is_cut(value, limit, piece):
    found = json_limits.excess(json.dumps(value).encode(), limit, inf, piece)
    assert found == ("depth" if depth(value) > limit else None)


@given(st.dictionaries(texts | st.just("model"), values), st.text(), st.sampled_from([None, 1]))
def test_adding_the_model_changes_nothing_else(body, name, indent):
    raw = f" {json.dumps(body, indent=indent)}\n".encode()
    assert json.loads(with_model(raw, name)) == {**body, "model": name}


def test_what_vllm_reads_is_not_refused():
    assert inspect(b'{"model": "m", "prompt": "\\ud83d", "top_p": NaN}', 5, inf)[1].model == "m"


def count(value):
    if isinstance(value, dict):
        return 40 + 12 * len(value) + count(list(value.values()))
    return 1 + (sum(map(count, value)) or 1) if isinstance(value, list) else 1


@given(values, st.integers(1, 20))
def test_the_limit_on_values_is_exact_however_the_text_is_cut(value, piece):
    text = json.dumps(value).encode()
    assert json_limits.excess(text, 99, count(value), piece) is None
    assert json_limits.excess(text, 99, count(value) - 1, piece) == "values"


@given(st.lists(values, min_size=1), st.integers(1, 20))
def test_an_arrays_items_are_counted_however_the_text_is_cut(value, piece):
    assert json_limits.items(json.dumps(value).encode(), piece) == len(value)


@pytest.mark.parametrize("name", ["NaN", "to-Infinity", "\U0001f600", "\ud83d"])
def test_a_name_is_read_as_sent_beside_what_only_vllm_parses(name):
    body = json.dumps({"x": ["[ ]", float("nan"), -float("inf"), "\udc00"], "model": name})
    assert inspect(body.encode(), 5, inf)[1].model == name


@pytest.mark.parametrize("ending", ["0", "NaN"])
@pytest.mark.parametrize("field", ["unknown", "model", "n", "request_id", "prompt", "vllm_xargs"])
def test_no_large_value_is_built(field, ending):
    many = f'{{"x": [{"[]," * 300_000}{ending}], "num_speculative_tokens": 3}}'
    body = f'{{"{field}": {many}}}'.encode()
    tracemalloc.start()
    _, peek = inspect(body, 5, inf)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * len(body)
    assert peek.vllm_xargs == ({"num_speculative_tokens": 3} if field == "vllm_xargs" else None)


def test_a_prompt_of_a_million_ids_is_well_within_the_default():
    body = json.dumps({"prompt": [151_000] * 3 * 2**20}).encode()
    assert inspect(body, 5, Server().max_json_values)[1].prompts == 1


def test_a_total_at_its_default_refuses_nothing_that_a_raised_limit_allows():
    raised = Server(max_body_bytes=2**30, max_n=10_000)
    assert (raised.buffer_limit, raised.sequence_limit) == (2**31, 10_000)
    assert (Server().buffer_limit, Server().sequence_limit) == (2**29, 4096)
