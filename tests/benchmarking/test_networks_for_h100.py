"""What XLA's GPU compiler makes of the benchmark's networks: `make test-h100`."""

from functools import partial

import jax
import pytest
from support.devices import exchanges
from support.h100 import bytes_moved, compile_for_h100, cudnn_calls, on_h100, our_targets

import jax_gradops as jg
from benchmarks.gpu.steps import loss_gradient
from benchmarks.steps import flax_networks
from benchmarks.steps.sizes import Tier
from jax_gradops._backend.cuda_defaults import trying_stencils

pytestmark = pytest.mark.h100

NETWORKS = {
    "resnet": (
        flax_networks.ResNet([Tier(64, 1, 1), Tier(128, 1, 2)]),
        {"max_pool": 1, "max_pool_scatter": 1},
    ),
    "mobilenet": (
        flax_networks.MobileNetV2([Tier(16, 1, 1), Tier(24, 1, 2, 6)]),
        {"conv_forward": 2, "conv_backward": 2},
    ),
}


@pytest.mark.parametrize(
    ("name", "dtype", "devices"),
    [("resnet", "float32", 1), ("resnet", "bfloat16", 4), ("mobilenet", "bfloat16", 1)],
)
def test_a_flax_network_gains_our_kernels_and_no_copy(name, dtype, devices):
    model, targets = NETWORKS[name]
    images = on_h100((16, 64, 64, 3), dtype, devices, sharded=True)
    variables = jax.eval_shape(model.init, jax.random.key(0), images)
    types = jax.tree.map(lambda a: on_h100(a.shape, dtype, devices), variables), images
    stock = compile_for_h100(partial(loss_gradient, model), *types)
    with jg.enabled(), trying_stencils(True):
        ours = compile_for_h100(partial(loss_gradient, model), *types)
    assert our_targets(ours) == targets
    assert cudnn_calls(ours) <= cudnn_calls(stock)
    assert bytes_moved(ours, "copy", "transpose") <= bytes_moved(stock, "copy", "transpose")
    assert {kind for kind, _ in exchanges(ours)} <= {"all-reduce"}
