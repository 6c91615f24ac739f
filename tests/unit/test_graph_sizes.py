"""How a grid of batch sizes is thinned to meet the budget of graphs."""

import pytest

from draftgate.engine.length.graph_sizes import thin, within_budget

GRID = list(range(1, 201))


@pytest.mark.parametrize("padding", [1.0, 1.25, 1.5, 2.0])
def test_every_batch_finds_a_size_within_the_padding(padding):
    sizes = thin(GRID, padding)
    for batch in GRID:
        assert min(size for size in sizes if size >= batch) <= padding * batch


def test_thinning_keeps_no_size_that_the_padding_can_do_without():
    assert thin(GRID, 2.0) == [1, 4, 10, 22, 46, 94, 190, 200]


@pytest.mark.parametrize("grid", [[], [1], [1, 2]])
def test_a_grid_keeps_its_ends(grid):
    assert thin(grid, 2.0) == grid


def test_a_grid_within_the_budget_is_kept_whole():
    assert within_budget(GRID, len, fixed_graphs=40) == GRID


def test_a_few_graphs_are_kept_whatever_the_budget():
    assert within_budget(GRID[:40], len, fixed_graphs=1) == GRID[:40]


def test_a_grid_over_the_budget_gets_the_least_padding_that_meets_it():
    sizes = within_budget(GRID, lambda sizes: 6 * len(sizes), fixed_graphs=20)
    assert sizes == thin(GRID, 1.5)
    assert 6 * len(sizes) <= 100 < 6 * len(thin(GRID, 1.25))


def test_padding_stops_at_twice_even_if_the_budget_is_missed():
    assert within_budget(GRID, lambda sizes: 100 * len(sizes), fixed_graphs=1) == thin(GRID, 2.0)
