"""`draftgate train`: train a drafter on the user's prompts, judge it, and write its config."""

import argparse
from pathlib import Path

from draftgate.cli import arguments
from draftgate.cli.inputs import Inputs
from draftgate.cli.user_config import UserConfig, read_user_config
from draftgate.config import fields
from draftgate.config.dump import digest, to_yaml
from draftgate.config.fields import method_name
from draftgate.errors import ConfigError
from draftgate.host import installed
from draftgate.measuring.progress import printable, say
from draftgate.prompts.captured import is_captured
from draftgate.training import report
from draftgate.training.collecting import ANSWER_TOKENS, ON_CPU, ON_GPU
from draftgate.training.head_spec import METHODS, HeadSpec, plan_head
from draftgate.training.pipeline import Pipeline
from draftgate.training.report import render_training
from draftgate.training.rounds import Rounds
from draftgate.training.split import Split, split
from draftgate.training.traffic import MOST_PROMPTS, note_head
from draftgate.training.workspace import DEFAULT_CAP, DRAFTER, Record, Workspace
from draftgate.tuning import options
from draftgate.tuning.folder import CONFIG, REPORT, Folder, open_folder
from draftgate.tuning.options import number
from draftgate.tuning.ranking import disqualification
from draftgate.tuning.report.terminal import tune_table
from draftgate.tuning.run import winning_config


def run(argv: list[str]) -> int:
    args, loaded = arguments.parse(_parser(), argv)
    if not (args.out or args.publish):
        raise ConfigError(
            "give --out DIR for one run, or --publish DIR for a revision that servers try"
        )
    if args.every and not args.publish:
        raise ConfigError("--every repeats rounds that publish. Add --publish DIR")
    installed.require_vllm()
    inputs = Inputs(args, loaded)
    resolved, subject = inputs.resolved, inputs.subject
    user = read_user_config(_parser(), argv, resolved.config)
    spec = plan_head(subject.name, subject.model, args.method, args.start)
    if args.publish:
        _publish(args, inputs, user)
        return 0
    with open_folder(args.out) as folder:
        workspace = Workspace(folder)
        record, prompts = _begin_or_resume(args, inputs, spec, workspace)
        pipeline = Pipeline(args, resolved.config, spec, record, workspace)
        try:
            results = pipeline.run(prompts)
        except BaseException:
            say(f"The same command resumes the run. Until it ends, {args.out} holds users' text.")
            raise
        drafter, winner = str(workspace.drafter), results.recommendation
        setbacks = report.setbacks(record, results, pipeline.head, drafter, pipeline.given)
        config = pipeline.with_heads(user.config, winner.drafter if winner else None)
        text = winning_config(results, config, "train")
        folder.write(CONFIG, text, private=user.private)
        folder.write(REPORT, render_training(record, results, setbacks, user.serve_command))
        workspace.finish(record)
    print(tune_table(results, resumable=False))
    print(printable("\n".join(["", report.summary(record), *setbacks])))
    print(f"\nReport: {args.out / REPORT}\nServe:  {user.serve_command}")
    return 1 if disqualification(results, results.arm(pipeline.head)) else 0


def _begin_or_resume(
    args: argparse.Namespace, inputs: Inputs, spec: HeadSpec, workspace: Workspace
) -> tuple[Record, Split]:
    subject = inputs.subject
    # Captured traffic keeps growing, so it is known by its place, and read only once.
    growing = is_captured(args.prompts)
    sample = None if growing else inputs.read(MOST_PROMPTS)
    identity = {
        "the model": [subject.model.model, subject.model.engine.get("revision")],
        "the prompts": sample.digest if sample else args.prompts.resolve(),
        "--method or --from": [spec.method, args.start],
        "--raw, --temperature or --max-tokens": [args.raw, args.temperature, args.max_tokens],
    }
    digests = {name: digest(value) for name, value in identity.items()}
    record = Record(method=spec.method, start=args.start, identity=digests)
    if kept := workspace.earlier(record):
        say("Resuming, with the prompts that the run began with.")
        return kept, workspace.prompts()
    inputs.present(sample := sample or inputs.read(MOST_PROMPTS))
    prompts = split(sample.prompts, sample.shortfall)
    workspace.cap(spec, args.max_disk_gb)
    record.aside, record.prompts = len(prompts.aside), len(prompts.training)
    record.duplicates, record.notes = prompts.duplicates, sample.notes
    say(f"{record.prompts:,} prompts to train on, and {record.aside} set aside for judging.")
    workspace.begin(record, prompts)
    if growing:
        note_head(args.prompts, workspace.drafter, args.start, sample.owners)
    return record, prompts


def _publish(args: argparse.Namespace, inputs: Inputs, user: UserConfig) -> None:
    rounds = Rounds(args, inputs.resolved, inputs.audience)

    def write_config() -> None:
        if not rounds.watcher and not (rounds.folder.path / CONFIG).exists():
            text = to_yaml(rounds.serving_config(user.config))
            Folder(rounds.folder.path).write(CONFIG, text, private=user.private)
            say(f"To serve the head and its revisions: {user.serve_command}")

    if args.every:
        rounds.repeat(args.every, write_config)
    rounds.run_one(write_config)


def _duration(text: str) -> float:
    try:
        return float(fields.duration(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _head(text: str) -> str:
    """A folder as an absolute path, or a hub id."""
    path = Path(text).expanduser()
    return str(path.resolve()) if path.exists() else text


def _parser() -> argparse.ArgumentParser:
    parser = arguments.parser(
        "train",
        "Train a drafter on the model's own answers to your prompts. Then measure it, on prompts\n"
        "that were set aside, against no drafter and the selected one, and write the winner's\n"
        "config with a report. The same command resumes an interrupted run.",
    )
    add = parser.add_argument
    add(
        "--out",
        type=options.path,
        metavar="DIR",
        help=f"Where {DRAFTER}/, {CONFIG} and {REPORT} go. With --publish, only working files.",
    )
    add(
        "--publish",
        type=options.path,
        metavar="DIR",
        help="Continue the head that serves on the new traffic, and add a revision to this "
        "folder: a drafter's `updates`. The servers judge it.",
    )
    add("--every", type=_duration, metavar="DURATION", help="Repeat that, such as every 6h.")
    options.add_shared_flags(parser, prompts_required=True)
    add("--method", type=method_name, choices=METHODS, help="Default: eagle3, or that of --from.")
    add("--from", dest="start", type=_head, metavar="HEAD", help="A head to continue.")
    add(
        "--minutes",
        type=number(float, 0.01),
        metavar="N",
        help=f"The most time for the training itself (default: {ON_GPU.minutes}; with no GPU, "
        f"{ON_CPU.minutes}).",
    )
    add(
        "--passes",
        type=number(int, 1),
        metavar="N",
        help="The most passes over the answers (default: 12, or more to make 1,000 steps).",
    )
    add(
        "--max-disk-gb",
        type=number(float, 0.001),
        metavar="GB",
        help="The cap on hidden states "
        f"(default: half the free space, up to {DEFAULT_CAP / 1e9:g}).",
    )
    options.add_sweep_flags(parser, f"{ANSWER_TOKENS:,}, and less in the measuring")
    return parser
