"""The batch sizes at which a varying length gets GPU graphs. Arithmetic only."""

from collections.abc import Callable, Sequence

LARGEST_GRAPH_TOKENS = 512
"""By default vLLM captures no graph for a step with more tokens."""
BUDGET = 5
"""All candidates together get this many times the graphs of one fixed length."""
FEW_GRAPHS = 64
"""So few are not worth any padding to save."""
PADDINGS = (1.0, 1.25, 1.5, 2.0)
"""How far a batch may be padded to meet the budget. The last holds even if the budget does not."""


def within_budget(
    grid: Sequence[int], count: Callable[[list[int]], int], fixed_graphs: int
) -> list[int]:
    """As much of `grid` as the budget allows. `count` gives the graphs that some sizes cost."""
    for padding in PADDINGS:
        sizes = thin(grid, padding)
        if count(sizes) <= max(BUDGET * fixed_graphs, FEW_GRAPHS):
            break
    return sizes


def thin(grid: Sequence[int], padding: float) -> list[int]:
    """Drops each size whose batches the next one takes, padded to at most `padding` times."""
    kept = list(grid[:1])
    for size, following in zip(grid[1:], [*grid[2:], None], strict=False):
        if following is None or following > padding * (kept[-1] + 1):
            kept.append(size)
    return kept


def graph_table(candidates: tuple[int, ...], largest_batch: int) -> list[tuple[int, int, int]]:
    """A table of length by batch size that makes a GPU capture graphs for every candidate.

    Where `graphs` cannot bound it, vLLM captures a length up to the largest batch that the table
    gives it. Taking turns puts each near the top, wherever `max_num_seqs` turns out to be. The
    scheduler never follows the table.
    """
    # The last turn covers a full batch. When that is large, short lengths are the ones it needs.
    crowded = largest_batch * (candidates[-1] + 1) > LARGEST_GRAPH_TOKENS
    turns = candidates if crowded else candidates[::-1]
    return [
        (size, size, turns[(largest_batch - size) % len(turns)])
        for size in range(1, largest_batch + 1)
    ]
