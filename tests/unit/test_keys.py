"""Key files: which lines are keys, whose they are, and following a file as it changes."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.config.keys import KeyRing, load_keys, parse_keys
from draftgate.config.load import load
from draftgate.errors import ConfigError
from draftgate.supervisor.reload import keys as following


def ring(tmp_path, data, **more):
    (file := tmp_path / "keys").write_bytes(data)
    return load_keys((), {"DRAFTGATE_API_KEY_FILE": str(file), **more}).api


def tenants(keys, *offered):
    return [keys.tenant_of([key.encode()]) for key in offered]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_a_file_as_saved_has_keys_tenants_and_comments(tmp_path, encoding):
    text = "one Search\r\n\r\n# search team\r\n two\tsearch  # né\r\n#old ads\r\nth#ree\r\n"
    keys = ring(tmp_path, text.encode(encoding), VLLM_API_KEY="four")
    assert tenants(keys, "one", "two") == ["search", "search"]
    assert tenants(keys, "th#ree") != [None]
    for other in ("# search team", "#", "#old", "old", "search", "one Search", "th", "four", ""):
        assert tenants(keys, other) == [None], other


def test_a_key_with_no_name_has_a_label_that_is_the_same_in_every_release(tmp_path):
    [label, other] = tenants(ring(tmp_path, b"one\ntwo"), "one", "two")
    assert label == "key-678cd9cdf714" != other
    assert tenants(load_keys(["one"], {}).api, "one") == [label]


def test_a_variable_with_one_line_is_one_key_whatever_it_holds():
    keys = load_keys((), {"DRAFTGATE_API_KEY": "two words #1\n"}).api
    assert [bool(each) for each in tenants(keys, "two words #1", "two")] == [True, False]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"\n", "is empty"),
        (b"# SECRET\n", "is empty"),
        (b"a\nSECRET the search team\n", "line 2 is not"),
        (b"search SECRET0123456789abcdef\n", "Put the key first"),
        (b"SECRET one\nSECRET two\n", "to another tenant"),
    ],
)
def test_a_bad_file_stops_the_start_and_is_not_quoted(tmp_path, data, words):
    with pytest.raises(ConfigError, match=words) as refusal:
        ring(tmp_path, data)
    assert "SECRET" not in str(refusal.value)


words = st.text("abc019-_", min_size=1, max_size=4)


@given(
    st.dictionaries(words, st.tuples(words, st.booleans(), st.sampled_from(["", " #", "\t# a"])))
)
def test_only_the_lines_that_are_not_commented_out_are_keys(lines):
    text = "\n".join(f"{'#' * off}{key} {name}{end}" for key, (name, off, end) in lines.items())
    keys = KeyRing(parse_keys(text).keys)
    assert tenants(keys, *lines) == [None if off else name for name, off, _ in lines.values()]
    assert set(tenants(keys, "", *(f"#{key}" for key in lines))) == {None}


@pytest.mark.parametrize("remove", [lambda file: file.write_text("\n"), lambda file: file.unlink()])
def test_a_file_that_goes_keeps_its_keys_briefly_and_never_opens_the_server(
    tmp_path, monkeypatch, remove
):
    file = following.KeyFile(keys := ring(tmp_path, b"one a"), lambda: None)

    def after_a_look():
        asyncio.run(file.look(at_once=True))
        assert keys.is_required
        return tenants(keys, "one", "two")

    remove(keys.file)
    assert after_a_look() == ["a", None]
    monkeypatch.setattr(following, "_GRACE_SECONDS", 0)
    assert after_a_look() == [None, None]
    keys.file.write_bytes(b"two b # \xfc\nthis line is wrong")
    assert after_a_look() == [None, "b"]


@pytest.mark.parametrize(
    ("tenants", "words"),
    [
        ("{ads: {models: [m]}, Ads: {}}", "'ads' is there twice"),
        ("{ads: {models: [n]}}", "no model is named 'n'"),
        ("{ads: {models: [alias]}}", "comes with the model m"),
    ],
)
def test_rules_that_would_not_hold_are_refused(tmp_path, tenants, words):
    models = "models: {m: {model: a/b, aliases: [alias]}}"
    (file := tmp_path / "c.yaml").write_text(f"{models}\ntenants: {tenants}")
    with pytest.raises(ConfigError, match=words):
        load([], {}, file)
