"""Random graphs and their first and second derivatives, fused, against stock JAX.

Stock `jit`, in the graph's own type, says what is finite and what is equal; float64 gives the
values. `--cases` and `--seed` choose the graphs; `make test-programs` draws 1,000.
"""

import numpy as np
import pytest
from support.fusion import fresh, run_fused
from support.graphs import draw_graph
from support.interpreter import in_float64
from support.rounding import disturbed

PARTS = 2
# Of an array's largest magnitude.
ALLOWED = {"float32": 2e-5, "bfloat16": 2**-4, "float16": 2**-7}
DISTURBED_RUNS = 16
WEIGHT_GRADIENTS = (4, 8)


def check_graph(seed, case):
    """Returns whether loops and chains ran, and the share of elements that were left out."""
    rng = np.random.default_rng([seed, case])
    graph = draw_graph(rng)
    dtype, count = graph.arrays[0].dtype, 9

    def program(*arrays):
        return *graph.derivatives(*arrays), *graph.equalities(*arrays)

    # Any choice of regions must be right.
    options = {"least_elements": rng.choice([8, 200]), "weigh": lambda loops: rng.random() - 0.2}
    options["band_bytes"] = [None, 300, 2000][case % 3]
    options["moves"] = case % 5 > 0
    got, runs = run_fused(program, *graph.arrays, **options)
    stock = fresh(program)(*graph.arrays)
    for ours, theirs in zip(got[count:], stock[count:], strict=True):
        assert ours.all() or not theirs.all(), "twins differ"

    got, stock = ([np.float64(a) for a in own[:count]] for own in (got, stock))
    want = in_float64(graph.derivatives, *graph.arrays)
    sure = [np.isfinite(a) & np.isfinite(b) for a, b in zip(want, stock, strict=True)]
    bounds = [
        ALLOWED[dtype.name] * abs(a[own]).max(initial=1) for a, own in zip(want, sure, strict=True)
    ]
    total = sum(own.sum() for own in sure)

    def is_off(results, share=1):
        triples = zip(results, want, bounds, strict=True)
        with np.errstate(invalid="ignore"):
            return [~(abs(a - b) <= share * bound) for a, b, bound in triples]

    if any((off & own).any() for off, own in zip(is_off(got), sure, strict=True)):
        # A near-tie that has tipped the same way for us and for stock JAX.
        with np.errstate(invalid="ignore"):
            alike = [
                abs(a - b) <= bound / 4 for a, b, bound in zip(got, stock, bounds, strict=True)
            ]
        sure = [
            own & ~(off & same) for own, off, same in zip(sure, is_off(got), alike, strict=True)
        ]
        for run in range(DISTURBED_RUNS):
            moved = disturbed(graph.derivatives, *graph.arrays, dtype=dtype, seed=run)
            sure = [own & ~off for own, off in zip(sure, is_off(moved, 1 / 2), strict=True)]
    for place, off in enumerate(is_off(got)):
        assert not (off & sure[place]).any(), f"result {place} is wrong"
        ours, theirs = np.isfinite(got[place]), np.isfinite(stock[place])
        # XLA's weight gradient also spreads a NaN to the taps that pair it with padding.
        agrees = ours >= theirs if place in WEIGHT_GRADIENTS else ours == theirs
        # Its gradient of a maximum is NaN where it rounds two copies of the operand differently.
        agrees |= ours & np.isfinite(want[place])
        assert agrees.all(), f"result {place} is finite in other places"
    return "fused_loop" in runs, "chain" in runs, 1 - sum(own.sum() for own in sure) / max(total, 1)


@pytest.mark.parametrize("part", range(PARTS))
def test_random_graphs(part, request):
    cases, seed = (request.config.getoption(name) for name in ("cases", "seed"))
    outcomes = []
    for case in range(part, cases, PARTS):
        try:
            outcomes.append(check_graph(seed, case))
        except AssertionError as error:
            raise AssertionError(f"case {case}: {error}") from error
        request.node.user_properties.append(("case", 1))
    fused, chained, left_out = np.mean(outcomes, 0)
    assert chained > 0
    assert fused > 0.8
    assert left_out < 0.1
