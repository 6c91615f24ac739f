"""`draftgate check`: whether each drafter fits its target."""

import json
from dataclasses import asdict
from typing import Any

from draftgate.cli import arguments
from draftgate.config.schema import Config
from draftgate.drafters.check import Survey, survey
from draftgate.drafters.findings import errors_in
from draftgate.drafters.plan import Plan, name_drafters


def run(argv: list[str]) -> int:
    parser = arguments.parser(
        "check",
        "Say whether each drafter fits its target, from config files and safetensors headers.",
    )
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    args, loaded = arguments.parse(parser, argv)
    config = name_drafters(loaded.config)
    result = survey(config)
    print(json.dumps(_as_data(config, result), indent=2) if args.json else _as_text(config, result))
    return 1 if errors_in(result.findings) else 0


def _verdict(plan: Plan) -> str:
    return "fails" if plan.errors else "fits" if plan.checked else "unchecked"


def _as_data(config: Config, result: Survey) -> dict[str, Any]:
    models = {
        name: {
            "model": model.model,
            "drafter": model.drafter,
            "drafters": {key: _drafter_data(plan) for key, plan in result.plans[name].items()},
        }
        for name, model in config.models.items()
    }
    findings = [asdict(finding) for finding in result.findings]
    return {"ok": not errors_in(result.findings), "models": models, "findings": findings}


def _drafter_data(plan: Plan) -> dict[str, Any]:
    found = plan.speculation
    return {
        "verdict": _verdict(plan),
        "method": found and found.method,
        "model": found and found.vllm_config.get("model"),
        "num_speculative_tokens": found and found.length,
        "default_length": found and found.default_length,
        "candidate_lengths": list(found.candidates) if found else [],
    }


def _as_text(config: Config, result: Survey) -> str:
    lines = []
    for name, model in config.models.items():
        lines.append(name if name == model.model else f"{name} ({model.model})")
        for key, plan in result.plans[name].items():
            selected = " (selected)" if key == model.drafter and len(model.drafters) > 1 else ""
            lines.append(f"  {key}{selected}: {_verdict(plan)}{_summary(plan)}")
        if not model.drafters:
            lines.append("  no drafter")
    if result.findings:
        lines += ["", *(f"{finding.level}: {finding}" for finding in result.findings)]
    levels = [finding.level for finding in result.findings]
    counts = (
        f"{levels.count(level)} {level}{'s' * (levels.count(level) != 1)}"
        for level in ("error", "warning")
    )
    return "\n".join([*lines, "", ", ".join(counts)])


def _summary(plan: Plan) -> str:
    if (found := plan.speculation) is None:
        return ""
    source = found.vllm_config.get("model")
    length = "left to vLLM" if found.length is None else str(found.length)
    if found.candidates:
        length += f" among {', '.join(map(str, found.candidates))}"
    if found.length == "auto":
        length += f" (default {found.default_length})"
    return f". {found.method}{f' from {source}' if source else ''}, length {length}"
