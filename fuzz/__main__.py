"""Fuzzes each target in turn, in a process of its own."""

import argparse
import importlib
import subprocess
import sys
import tempfile
from pathlib import Path

from fuzz import STRETCHES, TARGETS

KEPT = Path(".cache/fuzz")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"Of {', '.join(TARGETS)}. Default: all.")
    parser.add_argument("--seconds", type=int, default=180, help="For each target.")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="Run one saved input.")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := [name for name in args.targets if name not in TARGETS]:
        parser.error(f"no target is named {unknown[0]}. The choices: {', '.join(TARGETS)}")
    if args.replay and len(args.targets) != 1:
        parser.error("--replay needs the one target that saved the input")
    if args.folder:
        return _fuzz(args.targets[0], args.seconds, args.folder)
    failed = []
    for name in args.targets or TARGETS:
        # Made here, since libFuzzer ends its process without any clean-up.
        with tempfile.TemporaryDirectory(prefix="draftgate-fuzz-") as folder:
            if args.replay:
                target = importlib.import_module(f"fuzz.{name}")
                target.check(args.replay.read_bytes(), Path(folder))
                continue
            options = [f"--seconds={args.seconds}", f"--folder={folder}"]
            if subprocess.run([sys.executable, "-m", "fuzz", name, *options]).returncode:
                failed.append(name)
    for name in failed:
        print(f"{name} failed. Repeat it: python -m fuzz {name} --replay {KEPT}/{name}-FILE")
    return bool(failed)


def _fuzz(name: str, seconds: int, folder: Path) -> int:
    import atheris

    with atheris.instrument_imports(include=["draftgate"], enable_loader_override=False):
        target = importlib.import_module(f"fuzz.{name}")
    corpus, dictionary, scratch = KEPT / name, folder / "words", folder / "scratch"
    corpus.mkdir(parents=True, exist_ok=True)
    scratch.mkdir()
    for number, seed in enumerate(target.SEEDS):
        (corpus / f"seed-{number}").write_bytes(seed)
    words = ("".join(f"\\x{byte:02x}" for byte in word) for word in (*target.WORDS, *STRETCHES))
    dictionary.write_text("".join(f'"{word}"\n' for word in words))
    options = {
        "dict": dictionary,
        "max_total_time": seconds,
        "max_len": 2048,
        "timeout": 10,
        "artifact_prefix": f"{KEPT}/{name}-",
        "print_final_stats": 1,
        "verbosity": 0,
    }
    print(f"Fuzzing {name} for {seconds} s", flush=True)
    argv = [name, str(corpus), *(f"-{key}={value}" for key, value in options.items())]
    atheris.Setup(argv, lambda data: target.check(data, scratch))
    atheris.Fuzz()
    return 0


if __name__ == "__main__":
    sys.exit(main())
