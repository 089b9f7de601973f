"""Pins what users' code and their exported programs depend on. A release may only add to it."""

import inspect
from pathlib import Path

import jax_gradops as jg
from jax_gradops import _native

TARGETS = """
adaptive_avg_pool_grad_v1 adaptive_avg_pool_v1 adaptive_max_pool_v1 avg_pool_grad_v1 avg_pool_v1
bias_grad_v1 col2im_v1 conv_forward_v1 conv_input_grad_v1 conv_weight_grad_v1 im2col_v1
max_pool_gather_v1 max_pool_scatter_v1 max_pool_v1 pad_v1 pad_value_grad_v1 unpool_grad_v1 unpool_v1
"""


def signature(value):
    if not callable(value) or value is jg.Explanation:
        return ""
    parameters = inspect.signature(value).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def test_public_names_and_signatures():
    found = [
        prefix + name + signature(getattr(module, name))
        for prefix, module in (("", jg), ("lax.", jg.lax))
        for name in module.__all__
    ]
    assert found == Path(__file__).with_name("public_names.txt").read_text().splitlines()


def test_ffi_target_names():
    for extension in filter(None, (_native.cpu, _native.cuda)):
        assert sorted(extension.targets()) == [f"gradops_{name}" for name in TARGETS.split()]
