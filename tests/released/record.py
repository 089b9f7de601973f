"""Records exported programs of the installed release, with inputs and results, for the tests.

Run it once for each release, with that release installed: `python record.py VERSION`. It writes
`VERSION.npz` beside itself, and the tests then hold all later code to that file. Names after the
version keep only the programs that start so: those that no earlier recording has.
"""

import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jax_gradops as jg

DEVICES = 4
FIRST = {"layout": "channels_first"}
IMAGES, PLANES = (4, 6, 5, 2), (4, 2, 6, 5)


def with_gradients(function):
    def passes(*inputs):
        y, backward = jax.vjp(function, *inputs[:-1])
        return y, *backward(inputs[-1])

    return passes


def max_pool_and_tangent(x):
    with jg.forward_mode():
        pool = partial(jg.max_pool, window=(3, 2), stride=2, padding=1, rounding="ceil")
        y, tangent = jax.jvp(pool, (x,), (x[:, ::-1],))
    return 8 * y + tangent


def pool_and_unpool(x):
    return jg.max_unpool(*jg.adaptive_max_pool(x, (4, 2), return_indices=True), x.shape[1:3])


def filters_first_only(x, w):
    with jg.enabled():
        numbers = ("NHWC", "OIHW", "NHWC")
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=numbers)


def patches_and_back(x, **layout):
    options = {"stride": (2, 1), "padding": (1, (0, 1)), "dilation": (1, 2), **layout}
    return jg.col2im(jg.im2col(x, (3, 2), **options) ** 2, (6, 5), (3, 2), **options)


# Each has its operands' shapes. Divisors are powers of two, so that results are exact.
conv = partial(jg.conv, stride=(2, 1), padding=(1, (2, -1)), dilation=(1, 2), groups=2)
average = partial(jg.avg_pool, window=2, padding=1)
PROGRAMS = {
    "conv": (conv, IMAGES, (3, 2, 1, 4), (4,)),
    "conv_highest": (partial(conv, precision="highest"), IMAGES, (3, 2, 1, 4), (4,)),
    "conv_first": (partial(conv, **FIRST), PLANES, (4, 1, 3, 2), (4,)),
    "conv_filters_first": (filters_first_only, (4, 6, 5, 6), (5, 6, 4, 5)),
    "conv_transpose": (partial(jg.conv_transpose, stride=2), (4, 5, 2), (3, 3, 2), (3,)),
    "max_pool": (max_pool_and_tangent, IMAGES),
    "max_pool_many_taps": (partial(jg.max_pool, window=256, stride=3), (4, 262, 1)),
    "avg_pool": (average, IMAGES),
    "avg_pool_without_padding": (partial(average, count_include_pad=False), IMAGES),
    "avg_pool_divisor": (partial(average, divisor=8), IMAGES),
    "adaptive_avg_pool": (partial(jg.adaptive_avg_pool, output_size=(4, 4)), IMAGES),
    "unpool": (pool_and_unpool, IMAGES),
    "patches": (patches_and_back, IMAGES),
    "patches_first": (partial(patches_and_back, **FIRST), PLANES),
    "pad": (lambda x, value: jg.pad(x, [(0, 0), (2, -1), (0, 3), (1, 0)], value), IMAGES, ()),
}
PROGRAMS["resize"] = partial(jg.resize, output_size=(12, 10)), IMAGES
for mode in ("reflect", "symmetric", "edge", "wrap"):
    widths = [(0, 0), (7, -1), (0, 3), (1, 0)]
    PROGRAMS[f"pad_{mode}"] = partial(jg.pad, pad_width=widths, mode=mode), IMAGES
    PROGRAMS[f"conv_{mode}"] = partial(conv, padding_mode=mode), IMAGES, (3, 2, 1, 4), (4,)


def upsampling(x, w, dy):
    """Its kernels read the weights mirrored."""
    layer = partial(lax.conv_transpose, strides=(2, 2), padding="SAME")
    return with_gradients(layer)(x, w, dy)


def two_layers(x, w):
    """Its loops work in place, and a weight gradient has an operand that only makes it wait."""

    def loss(x, w):
        for _ in range(2):
            x = lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
            x = jax.nn.relu(x - x.mean((1, 2), keepdims=True)) / 4
        return x.sum()

    return jax.grad(loss, (0, 1))(x, w)


def exact_operations(x, row, column, mask):
    y = jnp.where((x < row) & ~(x == column) | (x <= -2) & mask, -x * row, abs(x) / 4 + column)
    y = jnp.minimum(jnp.maximum(y, -5), 6) - jnp.sqrt(x * x)
    sums = y.sum(), y.sum((0, 1)), y.sum(2), y.sum((1, 2)), y.sum(1)
    return jg.max_pool(x, 32), y, y > 0, *sums


def roundings(x):
    y = x * 683.75
    halves = [y.astype(dtype) * 3 for dtype in ("bfloat16", "float16")]
    bits = lax.bitcast_convert_type(y, "int32") & 0x7FFFF000
    return jg.max_pool(x, 32), y.sum(2), *halves, bits


def functions(x):
    y = abs(x) / 4 + 0.5
    own = (lax.exp, lax.expm1, lax.log, lax.log1p, lax.logistic, lax.tanh, lax.erf, lax.erfc)
    return jg.max_pool(x, 32), *(function(y) for function in own)


# These are recorded under `enable()`. Those of "functions" alone round.
BOX = (2, 64, 64)


def inverted_residual(x, up, taps, down, scale):
    """Its arrays are large enough to be chained, but its inputs and results are small."""

    def layers(x, up, taps, down):
        y = jax.nn.relu(jg.conv(jnp.tile(x, (1, 8, 8, 1)), up) * scale)
        y = jax.nn.relu(jg.conv(y, taps, padding=1, groups=128) - scale)
        return jg.conv(y * scale, down)[:, ::7, ::5]

    y, backward = jax.vjp(layers, x, up, taps, down)
    return y, *backward(jnp.sign(y))


def views_and_bits(x, y):
    joined = jnp.concatenate([x, y[..., 8:40]], -1)
    kept = jax.random.bernoulli(jax.random.key(7), 0.75, joined.shape)
    z = jnp.where(kept, joined * joined, 0)
    return jg.max_pool(x, 32), z.sum((0, 1)), z.max(-1), (z * z).sum(-1)


def joined_for_a_layer(x, up, down):
    """Two loops write the parts of a concatenation, and a third copies one."""

    def layers(x):
        a, b, c = (jg.conv(jnp.tile(x, (1, 8, 8, 1)), own) for own in up)
        parts = (jax.nn.relu(own - own.mean((0, 1, 2))) for own in (a, b))
        return jg.conv(jnp.concatenate([*parts, c], -1), down)[:, ::7, ::5]

    y, backward = jax.vjp(layers, x)
    return y, *backward(jnp.sign(y))


def attention(q, k, v, dy):
    """Each query's largest score is far above all others or tied, so its weights are exact."""

    def attend(q, k, v):
        scores = jnp.where(jnp.arange(64) < 2, 256 * (q @ k.mT), -jnp.inf)
        return jax.nn.softmax(scores) @ v

    return jg.max_pool(q, 32), *with_gradients(attend)(q, k, v, dy)


FUSED = {
    "views": (views_and_bits, (16, 32, 64), (16, 32, 64)),
    "parts": (joined_for_a_layer, (2, 8, 8, 2), (3, 1, 1, 2, 32), (1, 1, 96, 2)),
    "attention": (attention, *[(4, 64, 32)] * 4),
    "mirrored": (upsampling, (2, 8, 8, 16), (4, 4, 16, 16), (2, 16, 16, 16)),
    "two_layers": (two_layers, (2, 16, 16, 16), (1, 1, 16, 16)),
    "operations": (lambda *a: exact_operations(*a[:3], a[3] > 0), BOX, (2, 64, 1), (64,), BOX),
    "roundings": (roundings, BOX),
    "functions": (functions, BOX),
    "chain": (
        inverted_residual,
        (2, 12, 12, 2),
        (1, 1, 2, 128),
        (3, 3, 1, 128),
        (1, 1, 128, 2),
        (128,),
    ),
}


def record(name, function, inputs):
    exported = jax.export.export(jax.jit(function), disabled_checks=jg.export_checks())(*inputs)
    entries = {f"{name}/program": np.frombuffer(exported.serialize(), np.uint8)}
    # The file format has no bfloat16, and float32 holds every value here.
    for kind, arrays in (("input", inputs), ("result", exported.call(*inputs))):
        entries |= {f"{name}/{kind}{i}": np.float32(a) for i, a in enumerate(arrays)}
    return entries


def exact_program(name, dtype="float32", sharded=False):
    function, *shapes = PROGRAMS[name]
    shapes.append(jax.eval_shape(function, *(np.zeros(s, "float32") for s in shapes)).shape)
    rng = np.random.default_rng(0)
    inputs = [rng.integers(-3, 4, shape).astype(dtype) for shape in shapes]
    if sharded:
        mesh = jax.make_mesh((DEVICES,), ("data",), (AxisType.Auto,))
        specs = [PartitionSpec() for _ in inputs]
        specs[0] = specs[-1] = PartitionSpec("data")
        inputs = jax.device_put(inputs, [NamedSharding(mesh, spec) for spec in specs])
    with jax.enable_x64(dtype == "float64"):
        label = f"{name}-{dtype}" + "-sharded" * sharded
        return record(label, with_gradients(function), inputs)


def fused_program(name, dtype="float32"):
    function, *shapes = FUSED[name]
    rng = np.random.default_rng(0)
    inputs = [rng.integers(-3, 4, shape).astype(dtype) for shape in shapes]
    with jg.enabled():
        return record(f"{name}-{dtype}", function, inputs)


def winograd_program():
    """y and dx of learned weights, on images that are blank but for one square."""
    rng = np.random.default_rng(0)
    x, dy = np.zeros((2, 2, 12, 12, 32), np.float32)
    x[0, 2:6, 2:6], dy[0, 2:6, 2:6] = np.float16(rng.standard_normal((2, 4, 4, 32)))
    w = np.float32(np.float16(rng.standard_normal((3, 3, 32, 32)) / 16))
    passes = with_gradients(partial(jg.conv, padding=1))
    return record("winograd", lambda *inputs: passes(*inputs)[:2], [x, w, dy])


def main(version, *names):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    # Source locations would put this machine's paths into the programs.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    entries = winograd_program()
    for name in PROGRAMS:
        entries |= exact_program(name) | exact_program(name, sharded=True)
    for dtype in ("float64", "bfloat16", "float16"):
        entries |= exact_program("conv", dtype) | exact_program("max_pool", dtype)
    for name in FUSED:
        entries |= fused_program(name)
    for dtype in ("bfloat16", "float16"):
        entries |= fused_program("operations", dtype)
    if names:
        entries = {key: own for key, own in entries.items() if key.startswith(names)}
    # A recording is never replaced.
    with Path(__file__).with_name(f"{version}.npz").open("xb") as file:
        np.savez_compressed(file, **entries)


if __name__ == "__main__":
    main(*sys.argv[1:])
