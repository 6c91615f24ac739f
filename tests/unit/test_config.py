import shlex

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from draftgate.config.dump import to_yaml
from draftgate.config.load import load
from draftgate.config.schema import Drafter, Model, Server
from draftgate.errors import ConfigError
from tests.harness import ROOT

FILE = """\
server:
  port: 8100
models:
  qwen:
    model: Qwen/Qwen3-8B
    aliases: [default]
    drafter: spark
    drafters:
      spark:
        method: dspark
        model: deepseek-ai/dspark_qwen3_8b_block7
        engine: {max_num_batched_tokens: 16384}
      eagle: {method: eagle3, model: some/eagle, num_speculative_tokens: 5}
    engine: {tensor_parallel_size: 2, max_num_batched_tokens: 1}
    env: {VLLM_ROCM_USE_AITER: "1"}
    devices: [0, 1]
"""


@pytest.fixture
def read(tmp_path):
    def read(text, line="", encoding="utf-8", **environ):
        (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
        return load(shlex.split(line), environ, tmp_path / "c.yaml").config

    return read


def only_model(line):
    [model] = load(shlex.split(line), {}).config.models.values()
    return model


def test_a_drafters_options_are_laid_over_the_models_and_flags_over_both(read):
    model = read(FILE).models["qwen"]
    assert model.engine_options("spark") == {
        "tensor_parallel_size": 2,
        "max_num_batched_tokens": 16384,
    }
    assert model.engine_options("none")["max_num_batched_tokens"] == 1
    flagged = read(FILE, "--max-num-batched-tokens 7").models["qwen"]
    assert flagged.engine_options("spark")["max_num_batched_tokens"] == 7


def test_flags_beat_the_environment_which_beats_the_file(read):
    assert read(FILE).server.port == 8100
    assert read(FILE, DRAFTGATE_SERVER_PORT="8200").server.port == 8200
    assert read(FILE, "--port 8300", DRAFTGATE_SERVER_PORT="8200").server.port == 8300
    assert read(FILE, DRAFTGATE_SERVER_PORT="tcp://x:80", DRAFTGATE_PORT="1").server.port == 8100


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, encoding):
    saved = (
        ("\n---\n" + FILE)
        .replace("method: dspark", "Method: DSpark")
        .replace("tensor_parallel_size", "tensor-parallel-size")
        .replace('"1"', "true")
        .replace("[0, 1]", "0,1")
        .replace("[default]", "default")
        .replace("\n", "  \r\n\r\n")
    )
    assert read(saved, encoding=encoding) == read(FILE)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("aliases", "alises", "line 6: models.qwen.alises: unknown key. Did you mean 'aliases'?"),
        ("port:", "prot:", "line 2: server.prot: unknown key. Did you mean 'port'?"),
        ("models:", "modles:", "Did you mean 'models'?"),
        ("ive_tokens", "ive_token", "drafters.eagle: unknown key 'num_speculative_token'. Did you"),
        ("drafter: spark", "drafter: sprak", "Did you mean 'spark'?"),
        ("      eagle:", "      spark:", "line 13: 'spark' is already set on line 9"),
        ("      eagle:", "      none:", "`none` means no drafter"),
        ("    aliases", "\taliases", "line 6: bad YAML.*not tabs"),
        ("tokens: 5", "tokens: -1", "give `auto` or 0 to 128"),
        ("tensor_parallel_size", "grpc_port", "--grpc-port cannot be honoured"),
        ("port: 8100", "api_key: hunter2", "Set DRAFTGATE_API_KEY"),
        ("server:", "version: 2\nserver:", "Upgrade draftgate"),
        ("models:", "models:\n  default: some/model", "both answer to 'default'"),
    ],
)
def test_a_mistake_is_named_with_its_place_and_remedy(read, old, new, message):
    with pytest.raises(ConfigError, match=message.replace("?", r"\?")) as raised:
        read(FILE.replace(old, new, 1))
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("flag", "selected"), [("eagle", "eagle"), ("EAGLE-3", "eagle"), ("ngram",) * 2, ("none",) * 2]
)
def test_the_drafter_flag_takes_a_name_a_method_or_none(read, flag, selected):
    assert read(FILE, f"--drafter {flag}").models["qwen"].drafter == selected


def test_a_model_named_like_a_number_keeps_its_name(read):
    assert list(read("models: {3.10: a/b, on: a/c}").models) == ["3.10", "on"]


def test_a_vllm_serve_line_becomes_options():
    loaded = load(
        shlex.split(
            "org/m -tp 2 -O3 --max_model_len=32k --no-enable-prefix-caching --trust-remote-code "
            "--served-model-name a 7 --lora-modules x=/1 y=/2 --seed -1 --revision 1234 "
            "-cc.mode 0 -cc.custom_ops+ all,none --middleware p.A --middleware p.B --nnodes 1 "
            """--api-key k1 002 --shutdown-timeout 5 --allowed-origins '["https://a"]' """
            "--disable-uvicorn-access-log"
        ),
        {},
    )
    model = loaded.config.models["a"]
    assert (model.model, model.aliases, model.adapters) == ("org/m", ("7",), ("x", "y"))
    assert model.engine == {
        "tensor_parallel_size": 2,
        "optimization_level": 3,
        "max_model_len": "32k",
        "enable_prefix_caching": False,
        "trust_remote_code": True,
        "lora_modules": ["x=/1", "y=/2"],
        "seed": -1,
        "revision": "1234",
        "compilation_config": {"mode": 0, "custom_ops": ["all", "none"]},
        "middleware": ["p.A", "p.B"],
        "nnodes": 1,
    }
    assert loaded.api_keys == ("k1", "002")
    wanted = Server(shutdown_timeout=5, allowed_origins=["https://a"], access_log="off")
    assert loaded.config.server == wanted


@pytest.mark.parametrize(
    "line", ["--model a/b --seed 1", "--seed 1 a/b", "--seed=1 a/b", "--enforce-eager a/b --seed 1"]
)
def test_the_model_may_follow_flags(line):
    assert (only_model(line).model, only_model(line).engine["seed"]) == ("a/b", 1)


def test_vllms_speculative_flags_keep_vllms_defaults_and_ours_give_auto():
    theirs = only_model("""m --speculative-config '{"model": "ngram"}' --spec-tokens 3""")
    assert theirs.drafters["ngram"].num_speculative_tokens == 3
    assert theirs.drafters["ngram"].vllm_keys == {"prompt_lookup_min": 5, "prompt_lookup_max": 5}
    assert only_model("m --spec-method mtp").drafters["mtp"].num_speculative_tokens is None
    assert only_model("m -sc.method mtp").drafters["mtp"].num_speculative_tokens is None
    ours = only_model("m --spec-model d")
    assert ours.drafters[ours.drafter] == Drafter(model="d", num_speculative_tokens="auto")


def test_a_length_alone_is_for_the_drafter_that_a_checkpoint_brings_along():
    model = only_model("""m --speculative-config '{"num_speculative_tokens": 5}'""")
    assert model.drafters[model.drafter].num_speculative_tokens == 5


def test_a_models_own_settings_are_flags_too():
    model = only_model("m --stall-timeout 5 --per-request-length")
    assert (model.stall_timeout, model.per_request_length, model.engine) == (5, True, {})


def test_the_example_files_load():
    examples = list((ROOT / "deploy/examples").glob("*.yaml"))
    assert sorted(len(load([], {}, file).config.models) for file in examples) == [1, 2, 2]


def test_none_added_to_a_line_gives_its_baseline():
    assert only_model("m --drafter ngram --spec-tokens 3 --drafter none").drafter == "none"


def test_sizes_in_dotted_options_are_numbers():
    assert only_model("m --a.b 1.5k --a.c 2M").engine == {"a": {"b": 1500, "c": 2 * 2**20}}


def test_a_flat_vllm_file_means_the_same_as_its_flags(read):
    flat = "model: a/b\nport: 9\nmax-model-len: 5\nserved-model-name: [x]\nspec-method: mtp\n"
    line = "a/b --port 9 --max-model-len 6 --served-model-name x --spec-method mtp"
    assert read(flat, "--max-model-len 6") == load(shlex.split(line), {}).config


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "no model given"),
        ("m --nnodes 2 --node-rank 2", "count the ranks from 0"),
        ("m --node-rank 1", "Give every node the number of nodes"),
        ("m --nnodes 2 --headless", "node 0 serves the API"),
        ("m --nnodes two", "--nnodes"),
        ("m --nnodes 2 --master-port 65535", "--master-port"),
        ("m --nnodes 2 --distributed-executor-backend ray", "vLLM's own executor"),
        ("m --nnodes 2 --data-parallel-hybrid-lb", "node 0 takes every request"),
        ("m --nnodes 2 --data-parallel-rank 0", "Remove --data-parallel-rank"),
        ("m --grpc", "--grpc cannot be honoured"),
        ("m --api-server-count 4", "--api-server-count cannot be honoured"),
        ("m --spec-tokens 3", "no drafter to apply to"),
        ("m --speculative-config {method:ngram}", "is not JSON"),
        ("m --api-key", "needs a value"),
        ("m --port", "port"),
        ("m --api-key -secret", "--api-key=KEY"),
        ("m --allowed-origins [*]", "double quotes"),
        ("m --spec-method eagle3 --drafter ngram", "selects ngram, but .* say eagle3"),
        ("m n", "only the model may"),
    ],
)
def test_a_line_that_cannot_be_honoured_is_refused_by_name(line, message):
    with pytest.raises(ConfigError, match=message):
        load(shlex.split(line), {})


scalars = st.sampled_from(
    [None, True, False, 0, 3, -1, 1.5, "", "a/b", "auto", "ngram", "none", "["]
)
keys = st.sampled_from(
    [*Model.model_fields, *Drafter.model_fields, "lora_modules", "port", "a.b", "", "X"]
)
values = st.recursive(
    scalars | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=8,
)
sections = st.dictionaries(keys, values, max_size=2)


@given(sections | values, sections)
def test_any_file_loads_and_writes_back_whole_or_gives_a_config_error(read, top, model):
    for data in (top, {"models": {"m": {"model": "a/b", **model}}}):
        try:
            config = read(yaml.safe_dump(data))
        except ConfigError:
            continue
        assert read(to_yaml(config)) == config


@given(
    st.lists(
        st.sampled_from(
            [
                *("--drafter", "--spec-tokens", "--spec-model", "--speculative-config", "-sc.a+"),
                *(
                    "--served-model-name",
                    "--lora-modules",
                    "--middleware",
                    "--model",
                    "--x.y",
                    "-z",
                ),
                *("--x", "ngram", "none", "3", "{", "{}", '{"method": 1}', "", "--", "--port=x"),
            ]
        ),
        max_size=6,
    )
)
def test_any_line_loads_and_writes_back_whole_or_gives_a_config_error(read, words):
    try:
        config = load(["a/b", *words], {}).config
    except ConfigError:
        return
    assert read(to_yaml(config)) == config


@pytest.mark.parametrize(
    "key", [name for name in Server.model_fields if name.endswith(("_bytes", "_size"))]
)
def test_a_size_may_be_written_with_its_unit(key):
    assert getattr(Server.model_validate({key: "700 MiB"}), key) == 700 * 2**20
