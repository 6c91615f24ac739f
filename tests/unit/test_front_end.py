"""A model whose media only vLLM's Rust front end reads."""

import shlex

import pytest

from draftgate.cli.main import main
from tests.unit.checkpoints import BODY, TARGET, as_if_installed, write

WORDS = "only the Rust front end reads the image and video input"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    as_if_installed(monkeypatch, "0.36.0")
    monkeypatch.delenv("VLLM_USE_RUST_FRONTEND", raising=False)
    target = write(tmp_path, TARGET | {"architectures": ["Glm5NextForConditionalGeneration"]}, BODY)

    def run(command, flags=""):
        return main([command, target, *shlex.split(flags)]), "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("command", ["check", "serve"])
@pytest.mark.parametrize("flags", ["", "--drafter ngram", "--limit-mm-per-prompt.image 0"])
def test_it_is_refused_before_it_loads(run, command, flags):
    status, said = run(command, flags)
    assert status == 1 and said.count(WORDS) == 1 and "--language-model-only" in said


@pytest.mark.parametrize(
    "flags",
    [
        "--language-model-only",
        "--language-model-only --drafter ngram",
        """--limit-mm-per-prompt '{"image": 0, "video": {"count": 0}}'""",
        "--limit-mm-per-prompt.image 0 --limit-mm-per-prompt.video 0",
    ],
)
def test_its_text_is_served(run, flags):
    status, said = run("check", flags)
    assert status == 0 and WORDS not in said


def test_the_variable_that_lets_it_start_leaves_a_warning(run, monkeypatch):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    status, said = run("check")
    assert status == 0 and WORDS in said
