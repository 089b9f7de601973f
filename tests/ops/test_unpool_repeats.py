"""`max_unpool(repeats="last")`, which overlapping windows need in order to agree with PyTorch."""

from functools import partial

import jax
import numpy as np
import pytest
from support.cases import with_gradients
from support.compare import assert_equal
from support.inputs import arrays
from support.runs import ROUTES, run_on

import jax_gradops as jg


@pytest.mark.parametrize("route", ROUTES)
def test_the_last_value_stays_and_alone_has_a_gradient(route):
    y, dx = arrays((2, 30, 3), (2, 7, 3))
    y[0, 0] = np.nan
    indices = np.random.default_rng(0).integers(-2, 9, y.shape)
    want, owners, dy = np.zeros_like(dx), {}, np.zeros_like(y)
    for (n, i, c), cell in np.ndenumerate(indices):
        if 0 <= cell < 7:
            want[n, cell, c], owners[n, cell, c] = y[n, i, c], (n, i, c)
    for cell, owner in owners.items():
        dy[owner] = dx[cell]
    unpool = partial(jg.max_unpool, output_size=(7,), repeats="LAST", implementation=route)
    function = with_gradients(partial(unpool, indices=indices))
    assert_equal(run_on(route, ("unpool", "unpool_grad"), function, y, dx), (want, dy), "float32")
    assert_equal([jax.vmap(unpool)(y, indices)], [want], "float32")


def test_pytorch_agrees_after_overlapping_windows():
    torch = pytest.importorskip("torch")
    (x,) = arrays((2, 3, 9, 9))
    y, indices = torch.nn.functional.max_pool2d(torch.tensor(x), 3, 2, return_indices=True)
    want = torch.nn.functional.max_unpool2d(y, indices, 3, 2).numpy()
    unpool = partial(jg.max_unpool, y.numpy(), indices.numpy(), (9, 9), layout="NCHW")
    np.testing.assert_array_equal(unpool(repeats="last"), want)
    assert (unpool() != want).any()
