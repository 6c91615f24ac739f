"""`draftgate check`: whether each drafter fits its target."""

import json
from dataclasses import asdict
from typing import Any

from draftgate.cli import arguments
from draftgate.config.vllm.facts import target_vllm
from draftgate.drafters.findings import errors_in
from draftgate.drafters.plan import Plan
from draftgate.drafters.resolved import ResolvedConfig, resolve_config


def run(argv: list[str]) -> int:
    parser = arguments.parser(
        "check",
        "Say whether each drafter fits its target, from config files and safetensors headers.",
    )
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    args, loaded = arguments.parse(parser, argv)
    result = resolve_config(loaded.config)
    print(json.dumps(_as_data(result), indent=2) if args.json else _as_text(result))
    return 1 if errors_in(result.findings) else 0


def _verdict(plan: Plan) -> str:
    return "fails" if plan.errors else "fits" if plan.checked else "unchecked"


def _as_data(result: ResolvedConfig) -> dict[str, Any]:
    models = {
        name: {
            "model": each.model.model,
            "drafter": each.model.drafter,
            "judged_by": (vllm := target_vllm(each.model.env)).facts.version,
            "installed_vllm": vllm.installed,
            "drafters": {key: _drafter_data(plan) for key, plan in each.declared_plans.items()},
        }
        for name, each in result.models.items()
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


def _as_text(result: ResolvedConfig) -> str:
    lines = []
    for name, model in result.config.models.items():
        lines.append(name if name == model.model else f"{name} ({model.model})")
        for key, plan in result.models[name].declared_plans.items():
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
    plans = (plan for model in result.models.values() for plan in model.plans.values())
    vllms = dict.fromkeys(f"Judged by {target_vllm(plan.env)}." for plan in plans)
    return "\n".join([*lines, "", *vllms, ", ".join(counts)])


def _summary(plan: Plan) -> str:
    if (found := plan.speculation) is None:
        return ""
    source = found.vllm_config.get("model")
    length = "left to vLLM" if found.length is None else str(found.length)
    if found.candidates:
        length += f" among {', '.join(map(str, found.candidates))}"
    if found.length == "auto":
        length += f" (default {found.default_length})"
    if not found.no_copies and (found.lookup or (found.lookup is None and found.length == "auto")):
        length += ", with lookup" + f" up to {found.lookup_length}" * bool(found.lookup_length)
    return f". {found.method}{f' from {source}' if source else ''}, length {length}"
