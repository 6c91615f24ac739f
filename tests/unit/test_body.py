import json

from hypothesis import given
from hypothesis import strategies as st

from draftgate.gateway.body import deeper_than, inspect
from draftgate.gateway.routing import with_model

texts = st.text('[]{}"\\a\n', max_size=6)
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
    assert deeper_than(json.dumps(value).encode(), limit, piece) == (depth(value) > limit)


@given(st.dictionaries(texts | st.just("model"), values), st.text(), st.sampled_from([None, 1]))
def test_adding_the_model_changes_nothing_else(body, name, indent):
    raw = f" {json.dumps(body, indent=indent)}\n".encode()
    assert json.loads(with_model(raw, name)) == {**body, "model": name}


def test_what_vllm_reads_is_not_refused():
    assert inspect(b'{"model": "m", "prompt": "\\ud83d", "top_p": NaN}', 5)[1].model == "m"
