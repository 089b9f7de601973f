"""One convolution or pool as a record, checked exactly against the reference on any route."""

import math
from dataclasses import dataclass

import jax
import numpy as np
import reference
from support import allowing, assert_equal, calls_per_pass, isas_for, run_counting, using_isa
from support import small_integers as draw

import jax_gradops as jg

CONV_PASSES = ("conv_forward", "conv_input_grad", "conv_weight_grad", "bias_grad")
MAX_PASSES = ("max_pool", "max_pool_scatter")
AVG_PASSES = ("avg_pool", "avg_pool_grad")


@dataclass
class Case:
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

    def __str__(self):
        return "-".join(f"{name[0]}{value}" for name, value in vars(self).items()).replace(" ", "")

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

    def _check(self, route, dtype, function, problem, calls):
        """Compares `function` with `problem(rng) -> (inputs, results)`; returns kernels run."""
        compiled, kernels = jax.jit(function), set()
        # New inputs each time, lest a result be right because its buffer still holds the last.
        for seed, isa in enumerate(isas_for(route)):
            inputs, want = problem(np.random.default_rng(seed))
            with allowing(dtype), using_isa(isa):
                got, runs = run_counting(compiled, *inputs)
            want = [a if a.dtype == np.int32 else a.astype(dtype) for a in want]
            assert_equal(got, want, context=f"of {self} on {route} {isa} {dtype}: {runs}")
            # XLA may drop a call whose result is empty.
            if all(a.size for a in (*inputs, *want)):
                assert calls_per_pass(runs) == (calls if route == "native" else {})
            kernels |= set(runs)
        return kernels


@dataclass
class Conv(Case):
    filters: int = 0
    groups: int = 1

    @property
    def options(self):
        return self.geometry | {"groups": self.groups}

    @property
    def shapes(self):
        """Of x, w, the bias and dy."""
        w = (*self.window, self.channels // self.groups, self.filters)
        return self.x_shape, w, (self.filters,), self.y_shape(self.filters)

    def passes(self, route):
        def function(x, w, bias, dy):
            y, backward = jax.vjp(
                lambda *operands: jg.conv(*operands, **self.options, implementation=route),
                *(x, w, bias),
            )
            return y, *backward(dy)

        return function

    def check(self, route, dtype="float32"):
        def problem(rng):
            inputs = [draw(rng, shape, dtype) for shape in self.shapes]
            return inputs, reference.conv(*inputs, **self.options)

        calls = dict.fromkeys(CONV_PASSES, 1)
        return self._check(route, dtype, self.passes(route), problem, calls)


@dataclass
class Pool(Case):
    rounding: str = "floor"

    @property
    def geometry(self):
        return super().geometry | {"rounding": self.rounding}

    def check_max(self, route, dtype="float32", values=None):
        """Values, indices, gradient and tangent. `values` are those that x is drawn from."""

        def pool(x, **options):
            return jg.max_pool(x, self.window, **self.geometry, **options, implementation=route)

        def function(x, tangent, dy):
            y, backward, indices = jax.vjp(lambda x: pool(x, return_indices=True), x, has_aux=True)
            (dx,) = backward(dy)
            _, gather = jax.vjp(backward, dy)
            return pool(x), y, indices, dx, *gather((tangent,))

        def problem(rng):
            # Wide windows need many distinct values, or the winner is always among the first.
            x = draw(rng, self.x_shape, dtype, limit=min(math.prod(self.window), 250))
            if values is not None:
                x = rng.choice(values, self.x_shape).astype(dtype)
            y, indices = reference.max_pool(x, self.window, **self.geometry)
            tangent, dy = draw(rng, x.shape, dtype), draw(rng, y.shape, dtype)
            dx = reference.scatter(dy, indices, x.shape)
            return (x, tangent, dy), (y, y, indices, dx, reference.gather(tangent, indices))

        calls = {"max_pool": 2, "max_pool_scatter": 1, "max_pool_gather": 1}
        self._check(route, dtype, function, problem, calls)

    def check_avg(self, route, dtype="float32", **rule):
        options = self.geometry | rule

        def function(x, dy):
            y, backward = jax.vjp(
                lambda x: jg.avg_pool(x, self.window, **options, implementation=route), x
            )
            return y, *backward(dy)

        def problem(rng):
            # dy holds multiples of its divisors, so that dx is a sum of integers. A half type
            # cannot hold large multiples, so there it is zero.
            divisors = reference.divisors(self.size, self.window, **options)
            exact = draw(rng, self.y_shape(self.channels), "float64") * divisors
            dy = np.where(exact.astype(dtype) == exact, exact, 0).astype(dtype)
            x = draw(rng, self.x_shape, dtype)
            return (x, dy), reference.avg_pool(x, dy, self.window, **options)

        self._check(route, dtype, function, problem, dict.fromkeys(AVG_PASSES, 1))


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


def random_conv(seed):
    rng = np.random.default_rng(seed)
    # The most groups, and input and output channels per group: one row per kind of kernel.
    limits = [(1, 40, 70), (1, 4, 40), (9, 5, 5), (40, 1, 1), (12, 1, 4), (3, 20, 20)][seed % 6]
    groups, inputs, outputs = (int(rng.integers(1, top + 1)) for top in limits)
    return Conv(
        **random_geometry(rng), channels=groups * inputs, filters=groups * outputs, groups=groups
    )


def random_pool(seed):
    rng = np.random.default_rng(seed)
    rounding = ("floor", "ceil", "round")[seed % 3]
    return Pool(**random_geometry(rng), channels=int(rng.integers(1, 40)), rounding=rounding)
