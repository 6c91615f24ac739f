"""Runs the trainer's verbs on many jobs in one process, and prints what came of each."""

import json
import sys
from pathlib import Path

from draftgate.errors import ConfigError
from draftgate.messages.training import Job
from draftgate.training.trainer import launch, recipe


def outcome(verb, job):
    try:
        if verb == "build":
            return str(launch.build_untrained(job, Path(job.folder)))
        launch.train(job)
    except ConfigError as error:
        return str(error)
    return json.loads(Path(job.folder, "progress.json").read_text())


if __name__ == "__main__":
    cases = json.load(sys.stdin)
    found = {name: outcome(verb, Job(**job)) for name, (verb, job) in cases.items()}
    half_a_gibibyte = 8192 * 8192 * 4 * 2
    found["loading"] = [
        recipe.loading(half_a_gibibyte, *each) for each in [(8, 2**34), (1, 2**34), (1, 2**26)]
    ]
    print(json.dumps(found))
