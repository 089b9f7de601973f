"""Pins what users' code and their exported programs depend on. A release may only add to it."""

import inspect
from pathlib import Path

import pytest
from support.backends import emulator
from support.operators import OPERATORS

import jax_gradops as jg
from jax_gradops._backend import native

TARGETS = """
adaptive_avg_pool_grad_v1 adaptive_avg_pool_v1 adaptive_max_pool_v1 avg_pool_grad_v1 avg_pool_v1
bias_grad_v1 col2im_v1 conv_forward_v1 conv_input_grad_v1 conv_weight_grad_v1 im2col_v1
max_pool_gather_v1 max_pool_scatter_v1 max_pool_v1 pad_v1 pad_value_grad_v1 unpool_grad_v1 unpool_v1
"""


def signature(value):
    if not callable(value) or value in (jg.Explanation, jg.Profile):
        return ""
    parameters = inspect.signature(value).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def test_public_names_and_signatures():
    found = [
        prefix + name + signature(getattr(module, name))
        for prefix, module in (("", jg), ("lax.", jg.lax))
        for name in module.__all__
    ]
    pinned = Path(__file__).with_name("public_names.txt").read_text().splitlines()
    assert [line for line in found if line in pinned] == pinned
    # An operator of the shared suites may wait for its release to be pinned. No other name may.
    assert {line.split("(")[0] for line in found if line not in pinned} <= set(OPERATORS)


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_released_ffi_targets_stay(backend):
    extension = native.cpu if backend == "cpu" else native.cuda or emulator()
    assert set(extension.targets()) >= {f"gradops_{name}" for name in TARGETS.split()}
