"""Settings that vLLM refuses, or takes in a way that the operator would not expect."""

from collections.abc import Mapping

from draftgate.config.facts import judge_for, release
from draftgate.drafters.checkpoint import Settings
from draftgate.drafters.devices import option_count
from draftgate.drafters.findings import Report
from draftgate.drafters.resolve import Resolution

# In vLLM 0.32's order.
_PATH_WORDS = {"eagle-": "eagle", "eagle3": "eagle3", "dflash": "dflash", "dspark": "dspark"}
_LOSSY = {
    "synthetic": "accepts drafts at random, for benchmarks",
    "fly": "accepts some drafts that the target rejects",
}


def check_settings(resolved: Resolution, target: str, report: Report) -> None:
    keys = Settings(resolved.keys)
    if (verifier := keys.word("rejection_sample_method")) in _LOSSY:
        report.warning(
            f"the verifier is lossy: rejection_sample_method '{verifier}' {_LOSSY[verifier]}, so "
            "the output is not the target's. Remove it to keep the output."
        )
    shortest, longest = keys.count("prompt_lookup_min"), keys.count("prompt_lookup_max")
    if shortest and longest and shortest > longest:
        report.error(
            f"prompt_lookup_min is {shortest}, above prompt_lookup_max, {longest}. Lower it."
        )
    stages = option_count(resolved.engine, "pipeline_parallel_size", 1)
    if stages > 1 and vllm_version(resolved.env) == (0, 32):
        report.warning(
            "with pipeline parallelism, vLLM 0.32 cannot start a drafter under Model Runner V1, "
            "which it uses on a CPU and wherever its log says so. Use tensor parallelism alone, "
            "or vLLM 0.35."
        )
    if resolved.method in ("mtp", "gemma4_mtp", "draft_model"):
        _check_path(resolved, keys.word("model") or target, report)


def _check_path(resolved: Resolution, path: str, report: Report) -> None:
    word = next((word for word in _PATH_WORDS if word in path.lower()), None)
    if word is None or (version := vllm_version(resolved.env)) is None or version >= (0, 35):
        return
    say = report.error if version == (0, 32) else report.warning
    say(
        f"{path} has '{word}' in it, so vLLM 0.32 would run it as {_PATH_WORDS[word]} although the "
        f"method is {resolved.method}. Use a path without that word (a symbolic link will do), or "
        "vLLM 0.35."
    )


def vllm_version(env: Mapping[str, str]) -> tuple[int, int] | None:
    """The version that an engine with this environment would import, if any."""
    installed = judge_for(env).installed
    return release(installed) if installed else None
