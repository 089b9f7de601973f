"""`make replay`: its verdicts, and that each side is lowered by its own package."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from benchmarks import builds
from benchmarks.replay import __main__ as replay
from benchmarks.replay import record


def sines_first(x, y):
    x, y = jax.nn.relu(jnp.sin(x)), jnp.cos(y)
    return lax.while_loop(lambda z: z[0] < 9, lambda z: z - x, y)


def cosines_first(x, y):
    y, x = jnp.cos(y), jax.nn.relu(jnp.sin(x))
    return lax.while_loop(lambda z: z[0] < 9, lambda z: z - x, y)


def recorded(function):
    return record.record("", jax.jit(lambda x, y: function(x, y)).lower(*np.ones((2, 999), "f")))


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (sines_first, lambda x, y: sines_first(x, y), record.SAME),
        (sines_first, cosines_first, record.REORDERED),
        (lambda x, y: x - y, lambda x, y: y - x, record.REWIRED),
        (lambda x, y: x - y, lambda x, y: x + y, record.DIFFERENT),
        (lambda x, y: x + np.arange(999), lambda x, y: x + np.arange(1, 1000), record.DIFFERENT),
    ],
)
def test_verdicts(before, after, expected):
    assert record.verdict(recorded(before), recorded(after)) == expected


def test_each_side_is_lowered_by_its_own_package_and_only_once(tmp_path, capsys):
    packages = {tmp_path / own: builds.of_working_tree(tmp_path / f"{own}-build") for own in "ab"}
    with open(tmp_path / "b-build/jax_gradops/__init__.py", "a") as source:
        source.write("import functools\nenabled = functools.partial(enabled, fuse=False)\n")
    records = replay.lower(packages, ["graph-3"], compiles=False)
    assert replay.report(*records, tmp_path / "diffs") == {record.DIFFERENT: 1}
    assert "-> 0" in capsys.readouterr().out.split("gradops_fused_loop")[1].split(",")[0]
    assert "gradops_fused_loop" in (tmp_path / "diffs/graph-3.diff").read_text()

    assert replay.lower(packages, ["graph-3"], compiles=False) == records
    assert "Lowering" not in capsys.readouterr().err
    (tmp_path / "b-build/jax_gradops/__init__.py").write_text("raise SystemExit(1)")
    with pytest.raises(SystemExit, match="failed"):
        replay.lower(packages, ["graph-3"], compiles=False)
