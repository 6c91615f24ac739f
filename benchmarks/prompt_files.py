"""The time and memory that loading a prompt file takes, at 100,000 lines and at ten times that."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.common import interleave
from benchmarks.prompts import CODE_EDIT

LINES, TIMES, ROUNDS = 100_000, 10, 2
_LOAD = """
import resource, sys, pathlib, chardet
from draftgate.prompts.sample import load_sample
before = resource.getrusage(resource.RUSAGE_SELF)
load_sample(pathlib.Path(sys.argv[1]))
after = resource.getrusage(resource.RUSAGE_SELF)
print(sum(after[:2]) - sum(before[:2]), (after.ru_maxrss - before.ru_maxrss) * 1024 / 1e6)
"""


def write(path: Path, lines: int) -> Path:
    with path.open("w") as file:
        for number in range(lines):
            message = {"role": "user", "content": f"{number} {CODE_EDIT[number % len(CODE_EDIT)]}"}
            body = {"messages": [message], "max_tokens": 64, "temperature": 0.7}
            print(json.dumps({"url": "/v1/chat/completions", "body": body}), file=file)
    return path


def load(path: Path, _round: int) -> list[float]:
    """CPU-seconds and megabytes, in a new process."""
    return list(map(float, subprocess.check_output([sys.executable, "-c", _LOAD, path]).split()))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        files = {n: write(Path(folder, f"{n}.jsonl"), n) for n in (LINES, TIMES * LINES)}
        runs = interleave({f"{n:,}": partial(load, file) for n, file in files.items()}, ROUNDS)
        print("| Lines | File, MB | CPU-seconds | Memory added, MB |\n|---|---|---|---|")
        for file, (name, figures) in zip(files.values(), runs.items(), strict=True):
            seconds, megabytes = map(statistics.median, zip(*figures, strict=True))
            print(f"| {name} | {file.stat().st_size / 1e6:.0f} | {seconds:.1f} | {megabytes:.0f} |")


if __name__ == "__main__":
    main()
