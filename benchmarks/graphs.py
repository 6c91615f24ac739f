"""Prints the GPU graphs of `auto` beside a fixed length's, as the newest vLLM plans them, on a CPU.

python -m scripts.rigs && python -m benchmarks.graphs
"""

import argparse
import tempfile
from pathlib import Path

from tests.real import graph_cases

COLUMNS = (
    "Drafter (fixed at)",
    "`max_num_seqs`",
    "Target: fixed, `auto`, unbounded",
    "`auto` ÷ fixed",
    "With the drafter: fixed, `auto`, unbounded",
    "`auto` ÷ fixed",
    "Widest in tokens: fixed, `auto`, unbounded",
    "Lengths that keep all their graphs: `auto`, unbounded",
    "Worst padding ÷ fixed",
)


def row(name, found):
    engines = (graph_cases.at_default_length(found), found["auto"], found["unbounded"])
    target = [engine["graphs"]["target"] for engine in engines]
    every = [graph_cases.all_graphs(engine) for engine in engines]
    whole = [
        len(found["fixed"]) - len({length for _, length, _ in graph_cases.lost_graphs(found, side)})
        for side in ("auto", "unbounded")
    ]
    return (
        f"{name} ({found['default']})",
        str(found["auto"]["max_num_seqs"]),
        ", ".join(map(str, target)),
        f"{target[1] / target[0]:.1f}",
        ", ".join(map(str, every)),
        f"{every[1] / every[0]:.1f}",
        ", ".join(str(engine["widest"]) for engine in engines),
        f"{whole[0]}, {whole[1]} of {len(found['fixed'])}",
        f"{graph_cases.worst_padding(found):.2f}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", default="H100", choices=("H100", "L40S", "B200"))
    gpu = parser.parse_args().gpu
    with tempfile.TemporaryDirectory() as folder:
        cases = {
            f"{name}/{batch}": graph_cases.case(entry, batch, gpu=gpu, unbounded=True)
            for name, entry in graph_cases.drafters(Path(folder)).items()
            for batch in graph_cases.BATCHES
        }
        rows = [row(key.split("/")[0], found) for key, found in graph_cases.run(cases).items()]
    for cells in (COLUMNS, ["---"] * len(COLUMNS), *rows):
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
