"""`draftgate tune`: measure drafters and lengths, and write the winner's config."""

import argparse
import shlex
import stat
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from draftgate.cli import arguments
from draftgate.config.dump import to_yaml
from draftgate.config.fields import MAX_LENGTH
from draftgate.config.load import load
from draftgate.config.schema import NONE, Config
from draftgate.drafters.resolved import ResolvedModel
from draftgate.errors import ConfigError
from draftgate.tuning import confirmation, machine, options
from draftgate.tuning.arms import arm_for, holds_secret, resolve_subject, with_winner
from draftgate.tuning.folder import CONFIG, REPORT, RESULTS, Folder, open_folder
from draftgate.tuning.options import ON_CPU, ON_GPU, number, numbers
from draftgate.tuning.progress import say
from draftgate.tuning.ranking import summarise
from draftgate.tuning.report import render_report
from draftgate.tuning.results import Results, Workload
from draftgate.tuning.sweep import Sweep
from draftgate.tuning.terminal import config_comment, tune_table
from draftgate.tuning.verification import Scope
from draftgate.workloads.prompts import BUILT_IN_WARNING, Sample, load_sample

_FEWEST_CHECK_STREAMS = 4


def run(argv: list[str]) -> int:
    args, loaded = arguments.parse(_parser(), argv)
    resolved, subject = resolve_subject(loaded.config)
    config, model = resolved.config, subject.model
    if not model.drafters:
        raise ConfigError(
            "there is no drafter to measure. Declare some under `drafters:`, or add --drafter "
            f"ngram or --spec-model ID. `draftgate recipes {model.model}` lists published ones"
        )
    file = args.config.expanduser() if args.config else None
    if file and file.resolve() == (args.out / CONFIG).resolve():
        raise ConfigError(f"--out would overwrite your config, {file}. Choose another")
    sample = load_sample(args.prompts)
    if sample.source is None:
        say(f"Warning: {BUILT_IN_WARNING}")
    planned = _plan(args, subject, sample)
    scope = Scope(
        streams=max(*planned.workload.concurrency, _FEWEST_CHECK_STREAMS),
        max_tokens=options.effort_for(planned.hardware).check_tokens,
        seconds=planned.workload.seconds,
    )
    # Without this host's variables: the image's listen address must not travel with the file.
    server = arguments.parse(_parser(), argv, environ={})[1].config.server
    whole = _with_other_models(config.model_copy(update={"server": server}), file)
    private = holds_secret(whole) or (file is not None and not file.stat().st_mode & stat.S_IROTH)
    with open_folder(args.out) as folder:
        results = folder.resume(planned)
        if done := results.measurement_count:
            say(f"Resuming, with {done} measurements kept.")
        try:
            Sweep(config, sample.prompts, scope, results, folder).run()
        except KeyboardInterrupt:
            say(f"Interrupted. {args.out / RESULTS} is kept: the same command resumes the run.")
            raise
        folder.write(CONFIG, _conclude(results, whole, folder), private=private)
        serve = f"draftgate serve --config {shlex.quote(str(args.out / CONFIG))}"
        folder.write(REPORT, render_report(results, serve))
    print(tune_table(results))
    print(f"\nReport: {args.out / REPORT}\nServe:  {serve}")
    return 1 if confirmation.all_failed(results) else 0


def _parser() -> argparse.ArgumentParser:
    parser = arguments.parser(
        "tune",
        "Measure each declared drafter at each proposal length against no drafter, measure the\n"
        "winner's config in an engine of its own, and write it with a report.\n"
        "The same command resumes an interrupted run.\n"
        "--drafter adds to the declared drafters: all of them are measured.",
    )
    add = parser.add_argument
    add(
        "--out",
        type=lambda text: Path(text).expanduser(),
        required=True,
        metavar="DIR",
        help=f"Where {RESULTS}, {REPORT} and {CONFIG} go.",
    )
    options.add_shared_flags(parser)
    on_gpu, on_cpu = (",".join(map(str, effort.concurrency)) for effort in (ON_GPU, ON_CPU))
    add(
        "--concurrency",
        type=numbers(1, 2048),
        metavar="N,N",
        help=f"Numbers of streams (default: {on_gpu}; with no GPU, {on_cpu}).",
    )
    add(
        "--lengths",
        type=numbers(1, MAX_LENGTH),
        metavar="N,N",
        help="Proposal lengths (default: each drafter's candidate lengths).",
    )
    add("--repeats", type=number(int, 2, 1000), default=3, metavar="N", help="Default: 3.")
    add(
        "--seconds",
        type=number(float, 0.1),
        metavar="S",
        help="About how long one measurement takes with no drafter "
        f"(default: {ON_GPU.seconds}; with no GPU, {ON_CPU.seconds}).",
    )
    add(
        "--max-tokens",
        type=number(int, 2),
        metavar="N",
        help="The longest answer (default: each prompt's own or 256, less if time is short).",
    )
    add(
        "--temperature",
        type=number(float, 0),
        default=0,
        metavar="T",
        help="For prompts that give none (default: 0).",
    )
    return parser


def _plan(args: argparse.Namespace, subject: ResolvedModel, sample: Sample) -> Results:
    name, model = subject.name, subject.model
    hardware = machine.hardware()
    effort = options.effort_for(hardware)
    return Results(
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        name=name,
        model=model.model,
        software=machine.software(),
        hardware=hardware,
        workload=Workload(
            source=sample.source,
            prompts=sample.total,
            digest=sample.digest,
            concurrency=list(args.concurrency or effort.concurrency),
            repeats=args.repeats,
            seconds=args.seconds or effort.seconds,
            max_tokens=args.max_tokens,
            temperature=args.temperature,
            raw=args.raw,
            tolerance=args.tolerance,
        ),
        arms=[arm_for(subject, drafter, args.lengths) for drafter in (NONE, *model.drafters)],
    )


def _with_other_models(config: Config, file: Path | None) -> Config:
    """The models that --only left out belong in the written config too."""
    with suppress(ConfigError):  # A flat file may name no model.
        models = load([], {}, file).config.models if file else {}
        if config.models.keys() <= models.keys():
            return config.model_copy(update={"models": models | config.models})
    return config


def _conclude(results: Results, config: Config, folder: Folder) -> str:
    """Saves the choice, and gives the text of the config that serves it."""
    results.summary = summarise(results)
    results.recommendation = winner = confirmation.conclude(results)
    folder.save(results)
    model = with_winner(config.models[results.name], results.arm(winner.drafter), winner)
    config = config.model_copy(update={"models": config.models | {results.name: model}})
    return config_comment(results.name, winner) + to_yaml(config)
