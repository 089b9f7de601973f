"""`make bench-against` runs each build in its own process, and notices when they disagree."""

import re
from argparse import Namespace

import pytest

from benchmarks import builds
from benchmarks.against import __main__ as against

WRONG_MAXIMA = """
import jax
_reduce_window = jax.lax.reduce_window
jax.lax.reduce_window = lambda *args, **options: _reduce_window(*args, **options) * 1.01
"""


def test_only_the_program_that_a_build_gets_wrong_is_refused(tmp_path, capsys):
    packages = [builds.of_working_tree(tmp_path / own) for own in ("right", "wrong")]
    with open(tmp_path / "wrong/jax_gradops/__init__.py", "a") as source:
        source.write(WRONG_MAXIMA)
    options = Namespace(
        names=[["listed-4", "listed-5"]],
        batch=None,
        size=None,
        rounds=2,
        keep_memory=False,
        markdown=False,
    )
    with pytest.raises(SystemExit, match=r"disagree on listed-4$"):
        against.compare(packages, options)
    text = capsys.readouterr().out
    assert re.search(r"^listed-4 .* 1e-02  max", text, re.MULTILINE)
    assert re.search(r"^listed-5 .* 0e\+00  filter", text, re.MULTILINE)
