"""What YAML would make of a config, and what its writer meant."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.config.dump import to_yaml
from draftgate.config.load import load
from draftgate.errors import ConfigError


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load([], {}, tmp_path / "c.yaml").config

    return read


NUMBER_LIKE = st.from_regex(r"[0-9][0-9_.:xe]{0,7}[0-9]|20[0-9]{2}-01-0[1-9]", fullmatch=True)


@given(NUMBER_LIKE)
def test_text_stays_as_typed_and_is_written_back_so(read, text):
    config = read(f"""
server:
  root_path: {text}
models:
  m:
    model: {text}
    aliases:
      - {text}
    env:
      A: {text}
    engine:
      Tokenizer-Revision: {text}
    drafter:
      method: ngram
      revision: {text}
      env:
        B: {text}
""")
    model = config.models["m"]
    found = [config.server.root_path, model.model, *model.aliases, *model.engine.values()]
    found += [*model.environment("ngram").values(), model.drafters["ngram"].vllm_keys["revision"]]
    assert found == [text] * 7
    assert read(to_yaml(config)) == config


def test_numbers_stay_numbers_even_where_an_alias_is_text_elsewhere(read):
    model = read("""
X-Share: &share 0.90
x-common: &common {max_model_len: 32_768, hf_overrides: {revision: 1.10}}
models:
  m:
    model: a/b
    env: {SHARE: *share}
    engine: {<<: *common, gpu_memory_utilization: *share}
""").models["m"]
    assert model.env == {"SHARE": "0.90"}
    assert model.engine == {
        "max_model_len": 32768,
        "hf_overrides": {"revision": 1.1},
        "gpu_memory_utilization": 0.9,
    }


def test_a_flat_file_keeps_its_text_too(read):
    config = read("x-note: 1\nmodel: a/b\nserved-model-name: 3.10\nrevision: 0123456\n")
    assert config.models["3.10"].engine == {"revision": "0123456"}


@pytest.mark.parametrize("nesting", ["[{0}, {0}, {0}]", "{{a: {0}, b: {0}}}", "{{<<: [{0}, {0}]}}"])
def test_aliases_that_multiply_are_refused_with_the_limit(read, nesting):
    levels = [f"x-{n + 1}: &a{n + 1} {nesting.format(f'*a{n}')}" for n in range(60)]
    with pytest.raises(ConfigError, match=r"line \d+: the aliases expand to more than 1,000,000"):
        read("\n".join(["x-0: &a0 {k: v}", *levels, "models: {m: a/b}"]))


def test_an_alias_of_itself_is_refused(read):
    with pytest.raises(ConfigError, match="the aliases expand"):
        read("models: &m {m: {model: a/b, engine: *m}}")


def test_a_configs_encoding_is_never_guessed(read):
    with pytest.raises(ConfigError, match="line 2: not UTF-8"):
        read("models:\n  café: a/b\n".encode("cp1252"))


def test_text_stays_under_an_abbreviated_or_a_dotted_key(read):
    config = read("model: a/b\ncode-rev: 1.10\nspeculative-config.revision: 1.20\nspec-model: c/d")
    [model] = config.models.values()
    assert model.engine == {"code_revision": "1.10"}
    assert [each.vllm_keys["revision"] for each in model.drafters.values()] == ["1.20"]


def test_a_mapping_written_as_json_text_keeps_its_other_keys_under_a_flag(tmp_path):
    (file := tmp_path / "c.yaml").write_text("""override-generation-config: '{"top_k": 5}'""")
    model = load(["a/b", "--override-generation-config.min_p", "0"], {}, file).config.models["a/b"]
    assert model.engine == {"override_generation_config": {"top_k": 5, "min_p": 0}}
