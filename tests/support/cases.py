"""One call of an operator as a record, checked exactly against the reference on any route."""

import math
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jax_gradops as jg
from jax_gradops import _cpu
from jax_gradops._backend.backends import Plan
from support import reference
from support.backends import emulating, run_modes
from support.compare import assert_equal
from support.inputs import allowing
from support.inputs import small_integers as draw
from support.runs import as_joined, calls_per_pass, run_counting

CONV_PASSES = ("conv_forward", "conv_input_grad", "conv_weight_grad", "bias_grad")
MAX_PASSES = ("max_pool", "max_pool_scatter")
AVG_PASSES = ("avg_pool", "avg_pool_grad")
SPECIAL_VALUES = [-np.inf, -np.inf, -np.inf, np.nan, np.inf, -1, 0, 0, 1]


def with_gradients(function):
    """From the operands and `dy`, the value and the gradients."""

    def passes(*inputs):
        y, backward = jax.vjp(function, *inputs[:-1])
        return y, *backward(inputs[-1])

    return passes


def multiples(rng, divisors, shape, dtype):
    """An average's `dy` for which `dx` is a sum of integers; 0 where a half type has no such."""
    exact = draw(rng, shape, "float64") * divisors
    return np.where(exact.astype(dtype) == exact, exact, 0).astype(dtype)


def max_passes(pool, x, tangent, dy):
    y, backward, indices = jax.vjp(partial(pool, return_indices=True), x, has_aux=True)
    _, gather = jax.vjp(backward, dy)
    return pool(x), y, indices, *backward(dy), *gather((tangent,))


def max_problem(reference_pool, shape, taps, dtype, values, rng):
    """The inputs and the results of `max_passes`."""
    # Wide windows need many distinct values, or the winner is always among the first.
    x = draw(rng, shape, dtype, limit=min(taps, 250))
    if values is not None:
        x = rng.choice(values, shape).astype(dtype)
    y, indices = reference_pool(x)
    tangent, dy = draw(rng, shape, dtype), draw(rng, y.shape, dtype)
    dx = reference.scatter(dy, indices, shape)
    return (x, tangent, dy), (y, y, indices, dx, reference.gather(tangent, indices))


def channels_first(convolve):
    """`convolve` on channels-last arrays, computed in the other layout."""

    def transposed(x, w, bias, **options):
        x, w = jnp.moveaxis(x, -1, 1), jnp.moveaxis(w, (-1, -2), (0, 1))
        return jnp.moveaxis(convolve(x, w, bias, **options, layout="channels_first"), 1, -1)

    return transposed


class Record:
    def __str__(self):
        return "-".join(f"{name[0]}{value}" for name, value in vars(self).items()).replace(" ", "")

    def _check(self, route, dtype, function, problem, calls):
        """Compares `function` with `problem(rng) -> (inputs, results)`; returns kernels run."""
        compiled, kernels = jax.jit(function), set()
        for seed, (mode, context) in enumerate(run_modes(route).items()):
            with allowing(dtype), context:
                # No result may be right because its buffer still holds the last one. The cheaper
                # of two ways sees to that: new inputs, or a run on zeros.
                if seed == 0 or emulating():
                    inputs, want = problem(np.random.default_rng(seed))
                    want = [a if a.dtype == np.int32 else a.astype(dtype) for a in want]
                else:
                    jax.block_until_ready(compiled(*map(np.zeros_like, inputs)))
                got, runs = run_counting(compiled, *inputs)
            assert_equal(got, want, context=f"of {self} on {route} {mode} {dtype}: {runs}")
            # XLA may drop a call whose result is empty.
            if all(a.size for a in (*inputs, *want)):
                assert calls_per_pass(runs) == (as_joined(calls, runs) if route == "native" else {})
            kernels |= set(runs)
        return kernels


@dataclass
class Case(Record):
    size: tuple
    window: tuple | int
    channels: int
    stride: tuple | int = 1
    padding: tuple | int = 0
    dilation: tuple | int = 1
    batch: int = 2

    def __post_init__(self):
        for name in ("window", "stride", "padding", "dilation"):
            if isinstance(value := getattr(self, name), int):
                setattr(self, name, (value,) * len(self.size))
        self.padding = tuple((p, p) if isinstance(p, int) else p for p in self.padding)

    @property
    def geometry(self):
        return {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}

    @property
    def x_shape(self):
        return (self.batch, *self.size, self.channels)

    def y_shape(self, channels):
        return (
            self.batch,
            *reference.output_size(self.size, self.window, **self.geometry),
            channels,
        )


@dataclass
class Conv(Case):
    filters: int = 0
    groups: int = 1
    first: bool = False
    # Anything less allows Winograd's method, which is not exact.
    precision: str = "highest"

    def bind(self, convolve, route, **more):
        options = self.options | more | {"precision": self.precision, "implementation": route}
        return partial(channels_first(convolve) if self.first else convolve, **options)

    @property
    def options(self):
        return self.geometry | {"groups": self.groups}

    @property
    def shapes(self):
        """Of x, w, the bias and dy."""
        w = (*self.window, self.channels // self.groups, self.filters)
        return self.x_shape, w, (self.filters,), self.y_shape(self.filters)

    def passes(self, route):
        return with_gradients(self.bind(jg.conv, route))

    def cpu_plans(self, threads=1):
        """The CPU's plans for the forward pass, the input gradient and the weight gradient."""
        x, w, _, y = self.shapes
        if self.first:
            x, y = ((shape[0], shape[-1], *shape[1:-1]) for shape in (x, y))
            w = (w[-1], w[-2], *w[:-2])
        x, w, y = (((1, *shape), "float32") for shape in (x, w, y))
        low, high = map(list, zip(*self.padding, strict=True))
        attributes = {
            "stride": list(self.stride),
            "dilation": list(self.dilation),
            "padding_low": low,
            "padding_high": high,
            "groups": self.groups,
            "channels_first": self.first,
            "filters_first": self.first,
            "winograd": self.precision != "highest",
        }
        calls = {"forward": (x, w, y), "input_grad": (y, w, x), "weight_grad": (x, y, w)}
        return [
            Plan(*_cpu.plan(f"gradops_conv_{name}_v1", operands, [result], attributes, threads))
            for name, (*operands, result) in calls.items()
        ]

    def check(self, route, dtype="float32"):
        def problem(rng):
            inputs = [draw(rng, shape, dtype) for shape in self.shapes]
            return inputs, reference.conv(*inputs, **self.options)

        calls = dict.fromkeys(CONV_PASSES, 1)
        return self._check(route, dtype, self.passes(route), problem, calls)


def dense(size, window=3, channels=20, filters=19, **options):
    return Conv(size, window, channels, filters=filters, **options)


def grouped(size, groups, inputs, outputs, window=3, **options):
    return Conv(size, window, groups * inputs, filters=groups * outputs, groups=groups, **options)


def depthwise(size, window=3, channels=19, multiplier=1, **options):
    return grouped(size, channels, 1, multiplier, window, **options)


@dataclass
class ConvTranspose(Conv):
    """The transpose of the convolution with these fields, whose input size it restores."""

    @property
    def output_padding(self):
        outputs = self.y_shape(0)[1:-1]
        axes = zip(
            self.size, outputs, self.window, self.stride, self.dilation, self.padding, strict=True
        )
        return [size + sum(p) - (n - 1) * s - d * (k - 1) - 1 for size, n, k, s, d, p in axes]

    def check(self, route, dtype="float32"):
        def problem(rng):
            dy, w, _, x = (draw(rng, shape, dtype) for shape in self.shapes)
            bias = draw(rng, self.channels, dtype)
            dx, y, dw, _ = reference.conv(dy, w, 0, x, **self.options)
            dbias = np.float64(dy).sum(tuple(range(dy.ndim - 1)))
            return (x, w, bias, dy), (y + np.float64(bias), dx, dw, dbias)

        function = with_gradients(
            self.bind(jg.conv_transpose, route, output_padding=self.output_padding)
        )
        return self._check(route, dtype, function, problem, dict.fromkeys(CONV_PASSES, 1))


@dataclass
class Pool(Case):
    rounding: str = "floor"

    @property
    def geometry(self):
        return super().geometry | {"rounding": self.rounding}

    def check_max(self, route, dtype="float32", values=None):
        """Values, indices, gradient and tangent. `values` are those that x is drawn from."""

        pool = partial(jg.max_pool, window=self.window, **self.geometry, implementation=route)
        want = partial(reference.max_pool, window=self.window, **self.geometry)
        problem = partial(max_problem, want, self.x_shape, math.prod(self.window), dtype, values)
        calls = {"max_pool": 2, "max_pool_scatter": 1, "max_pool_gather": 1}
        self._check(route, dtype, partial(max_passes, pool), problem, calls)

    def check_avg(self, route, dtype="float32", **rule):
        options = self.geometry | rule

        function = with_gradients(
            partial(jg.avg_pool, window=self.window, **options, implementation=route)
        )

        def problem(rng):
            divisors = reference.divisors(self.size, self.window, **options)
            dy = multiples(rng, divisors, self.y_shape(self.channels), dtype)
            x = draw(rng, self.x_shape, dtype)
            return (x, dy), reference.avg_pool(x, dy, self.window, **options)

        self._check(route, dtype, function, problem, dict.fromkeys(AVG_PASSES, 1))


@dataclass
class Adaptive(Record):
    size: tuple
    outputs: tuple
    channels: int
    batch: int = 2

    @property
    def shapes(self):
        """Of x and y."""
        return [(self.batch, *size, self.channels) for size in (self.size, self.outputs)]

    def check_max(self, route, dtype="float32", values=None):
        pool = partial(jg.adaptive_max_pool, output_size=self.outputs, implementation=route)
        want = partial(reference.adaptive_max_pool, outputs=self.outputs)
        taps = 2 + math.prod(self.size) // max(1, math.prod(self.outputs))
        problem = partial(max_problem, want, self.shapes[0], taps, dtype, values)
        calls = {"adaptive_max_pool": 2, "unpool": 1, "unpool_grad": 1}
        self._check(route, dtype, partial(max_passes, pool), problem, calls)

    def check_avg(self, route, dtype="float32"):
        def problem(rng):
            divisors = reference.adaptive_divisors(self.size, self.outputs)
            x, dy = (
                draw(rng, self.shapes[0], dtype),
                multiples(rng, divisors, self.shapes[1], dtype),
            )
            return (x, dy), reference.adaptive_avg_pool(x, dy)

        pool = partial(jg.adaptive_avg_pool, output_size=self.outputs, implementation=route)
        calls = {"adaptive_avg_pool": 1, "adaptive_avg_pool_grad": 1}
        self._check(route, dtype, with_gradients(pool), problem, calls)

    def check_unpool(self, route, dtype="float32"):
        """With indices that repeat, and some that are out of range on either side."""

        def function(y, indices, dx):
            ours = partial(jg.max_unpool, indices=indices, output_size=self.size)
            return with_gradients(partial(ours, implementation=route))(y, dx)

        def problem(rng):
            dx, y = (draw(rng, shape, dtype, limit=200) for shape in self.shapes)
            indices = rng.integers(-2, math.prod(self.size) + 2, y.shape, np.int32)
            want = reference.scatter(y, indices, dx.shape), reference.gather(dx, indices)
            return (y, indices, dx), want

        self._check(route, dtype, function, problem, {"unpool": 1, "unpool_grad": 1})


@dataclass
class Patches(Case):
    def check(self, route, dtype="float32"):
        """im2col and col2im, channels-last and then channels-first."""
        options = self.geometry | {"window": self.window, "implementation": route}
        taps = math.prod(self.window)

        def function(*inputs):
            results = []
            for layout, x, cols in ("channels_last", *inputs[:2]), ("channels_first", *inputs[2:]):
                results.append(jg.im2col(x, layout=layout, **options))
                results.append(jg.col2im(cols, self.size, layout=layout, **options))
            return results

        def in_both_layouts(x, cols):
            shape = self.y_shape(taps * self.channels)
            first = [np.moveaxis(a, -1, 1) for a in (x, cols.mT.reshape(shape))]
            return [x, cols.reshape(shape), *first]

        def problem(rng):
            x = draw(rng, self.x_shape, dtype, limit=200)
            cols = draw(rng, (*self.y_shape(taps), self.channels), dtype, limit=200)
            sums = reference.col2im(cols, self.size, self.window, **self.geometry)
            want = in_both_layouts(sums, reference.im2col(x, self.window, **self.geometry))
            return in_both_layouts(x, cols), [want[place] for place in (1, 0, 3, 2)]

        self._check(route, dtype, function, problem, {"im2col": 2, "col2im": 2})


@dataclass
class Pad(Record):
    shape: tuple
    widths: tuple

    def check(self, route, dtype="float32"):
        def problem(rng):
            padded = [n + sum(pair) for n, pair in zip(self.shape, self.widths, strict=True)]
            x, dy = draw(rng, self.shape, dtype, limit=200), draw(rng, padded, dtype)
            value = np.array(rng.integers(201, 250), dtype)
            return (x, value, dy), reference.pad(x, value, dy, self.widths)

        function = with_gradients(
            lambda x, value: jg.pad(x, self.widths, value, implementation=route)
        )
        self._check(route, dtype, function, problem, {"pad": 2, "pad_value_grad": 1})


def random_geometry(rng):
    """Different sizes on each axis; padding that may crop, or be wider than the window."""
    rank = int(rng.integers(1, 4))
    axes = []
    for _ in range(rank):
        window, stride, dilation = (int(rng.integers(1, top + 1)) for top in (6 - rank, 4, 3))
        low, high = map(int, rng.integers(-2, 5, 2))
        least = max(1, dilation * (window - 1) + 1 - low - high)
        size = least + int(rng.integers(0, (40, 14, 6)[rank - 1]))
        axes.append((size, window, stride, (low, high), dilation))
    names = ("size", "window", "stride", "padding", "dilation")
    geometry = dict(zip(names, zip(*axes, strict=True), strict=True))
    return geometry | {"batch": int(rng.integers(1, 4))}


def random_conv(seed, kind=Conv):
    rng = np.random.default_rng(seed)
    # The most groups, and input and output channels per group: one row per kind of kernel.
    limits = [(1, 40, 70), (1, 4, 40), (9, 5, 5), (40, 1, 1), (12, 1, 4), (3, 20, 20)][seed % 6]
    groups, inputs, outputs = (int(rng.integers(1, top + 1)) for top in limits)
    return kind(
        **random_geometry(rng), channels=groups * inputs, filters=groups * outputs, groups=groups
    )


def random_pool(seed):
    rng = np.random.default_rng(seed)
    rounding = ("floor", "ceil", "round")[seed % 3]
    return Pool(**random_geometry(rng), channels=int(rng.integers(1, 40)), rounding=rounding)
