"""`draftgate tune`: measure drafters and lengths, and write the winner's config."""

import argparse

from draftgate.cli import arguments
from draftgate.cli.inputs import Inputs
from draftgate.cli.user_config import read_user_config
from draftgate.errors import ConfigError
from draftgate.measuring.progress import say
from draftgate.prompts.sample import BUILT_IN_WARNING
from draftgate.tuning import confirmation, options
from draftgate.tuning.folder import CONFIG, REPORT, RESULTS, open_folder
from draftgate.tuning.report.html import render_report
from draftgate.tuning.report.terminal import tune_table
from draftgate.tuning.run import measure, plan_results, winning_config


def run(argv: list[str]) -> int:
    args, loaded = arguments.parse(_parser(), argv)
    inputs = Inputs(args, loaded)
    config, model = inputs.resolved.config, inputs.subject.model
    if not model.drafters:
        raise ConfigError(
            "there is no drafter to measure. Declare some under `drafters:`, or add --drafter "
            f"ngram or --spec-model ID. `draftgate recipes {model.model}` lists published ones"
        )
    user = read_user_config(_parser(), argv, config)
    inputs.present(sample := inputs.read())
    if not sample.source:
        say(f"Warning: {BUILT_IN_WARNING}")
    planned = plan_results(args, inputs.subject, sample)
    with open_folder(args.out) as folder:
        try:
            results = measure(config, sample, planned, folder)
        except KeyboardInterrupt:
            say(f"Interrupted. {args.out / RESULTS} is kept: the same command resumes the run.")
            raise
        folder.write(CONFIG, winning_config(results, user.config, "tune"), private=user.private)
        folder.write(REPORT, render_report(results, user.serve_command))
    print(tune_table(results))
    print(f"\nReport: {args.out / REPORT}\nServe:  {user.serve_command}")
    return 1 if confirmation.all_failed(results) else 0


def _parser() -> argparse.ArgumentParser:
    parser = arguments.parser(
        "tune",
        "Measure each declared drafter at each proposal length against no drafter, measure the\n"
        "winner's config in an engine of its own, and write it with a report.\n"
        "The same command resumes an interrupted run.\n"
        "--drafter adds to the declared drafters: all of them are measured.",
    )
    parser.add_argument(
        "--out",
        type=options.path,
        required=True,
        metavar="DIR",
        help=f"Where {RESULTS}, {REPORT} and {CONFIG} go.",
    )
    options.add_shared_flags(parser)
    options.add_sweep_flags(parser)
    return parser
