"""Times the gradient of whole Flax networks on a GPU, under enable() and in stock JAX."""

import argparse
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen

import jax_gradops as jg
from benchmarks import timing
from benchmarks.options import positive
from benchmarks.steps import flax_networks, sizes
from jax_gradops._backend.cuda_defaults import trying_stencils
from jax_gradops._tools.tables import Table

NETWORKS = {
    "resnet18": flax_networks.ResNet(sizes.RESNET_18),
    "mobilenetv2": flax_networks.MobileNetV2(sizes.MOBILENET_V2),
    "convnext_t": flax_networks.ConvNeXt(sizes.CONVNEXT_T),
}
DTYPES = ("float32", "bfloat16")
# Under enable() with the present defaults, and with every stencil, whether or not it has won.
ROUTES = ("defaults", "stencils", "stock JAX")
COLUMNS = (
    *(f"{name}, ms" for name in ROUTES),
    "stock/defaults",
    "stock/stencils",
    "gradients differ by",
)
# Queued together, so that the GPU does not wait for the host between them.
STEPS = 5


def loss_gradient(model: linen.Module, variables: Any, images: jax.Array) -> Any:
    """Of a cross-entropy, in the parameters."""

    def loss(params: Any) -> jax.Array:
        logits, _ = model.apply({**variables, "params": params}, images, mutable="batch_stats")
        labels = jax.nn.one_hot(jnp.arange(len(images)) % sizes.CLASSES, sizes.CLASSES)
        return -(jax.nn.log_softmax(logits.astype(jnp.float32)) * labels).sum() / len(images)

    return jax.grad(loss)(variables["params"])


def draw_inputs(model: linen.Module, batch: int, size: int, dtype: str) -> tuple[Any, jax.Array]:
    """On the host, since Flax's own initialisers would each be compiled."""
    rng = np.random.default_rng(0)

    def draw(path: Any, leaf: Any) -> np.ndarray:
        if leaf.ndim == 1:
            return np.full(leaf.shape, path[-1].key in ("scale", "var"), dtype)
        return (rng.standard_normal(leaf.shape) / np.sqrt(leaf.size / leaf.shape[-1])).astype(dtype)

    images = rng.standard_normal((batch, size, size, 3), np.float32).astype(dtype)
    types = jax.eval_shape(model.init, jax.random.key(0), images)
    return jax.device_put((jax.tree.map_with_path(draw, types), images))


def _lower(model: linen.Module, inputs: Sequence[Any], route: str) -> Any:
    with (
        nullcontext() if route == "stock JAX" else jg.enabled(),
        trying_stencils(route == "stencils"),
    ):
        return jax.jit(partial(loss_gradient, model)).lower(*inputs)


def _seconds(step: Callable[[], Any]) -> float:
    def queued() -> None:
        jax.block_until_ready([step() for _ in range(STEPS)])

    return timing.take_turn(queued) / STEPS


def _cells(steps: Sequence[Callable[[], Any]]) -> list[str]:
    *got, want = (
        np.concatenate([np.ravel(leaf).astype(np.float32) for leaf in jax.device_get(leaves)])
        for leaves in (jax.tree.leaves(step()) for step in steps)
    )
    rounds = timing.in_rounds([partial(_seconds, step) for step in steps])
    times = list(map(statistics.median, rounds))
    difference = np.max([np.linalg.norm(own - want) for own in got]) / np.linalg.norm(want)
    ratios = (f"{times[-1] / own:.2f}" for own in times[:-1])
    return [*(f"{own * 1e3:.2f}" for own in times), *ratios, f"{difference:.1e}"]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.steps", description=__doc__)
    add = parser.add_argument
    add("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    add("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    add("--batch", type=positive, default=128, help="(default: %(default)s)")
    add("--size", type=positive, default=224, help="of the images (default: %(default)s)")
    add("--markdown", action="store_true", help="print a Markdown table")
    options = parser.parse_args(argv)

    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}; batches of {options.batch}.")
    rows = {}
    # Compiling takes far longer than timing, so all is compiled first, side by side.
    with ThreadPoolExecutor() as pool:
        for name in options.networks:
            for dtype in options.dtypes:
                inputs = draw_inputs(NETWORKS[name], options.batch, options.size, dtype)
                lowered = (_lower(NETWORKS[name], inputs, route) for route in ROUTES)
                rows[name, dtype] = inputs, [pool.submit(each.compile) for each in lowered]
    table = Table([("network", 12), ("dtype", 8), *COLUMNS], options.markdown)
    print("", table.header(), sep="\n")
    for labels, (inputs, programs) in rows.items():
        steps = [partial(program.result(), *inputs) for program in programs]
        print(table.row([*labels, *_cells(steps)]), flush=True)


if __name__ == "__main__":
    main()
