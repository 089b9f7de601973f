"""Any operator on one set of structured data, and the rules that its results must follow."""

import jax.numpy as jnp
import numpy as np

from support import structured
from support.backends import emulating, on_gpu
from support.compare import WINDOW_ERROR, WINOGRAD_ERROR, assert_same_bits, assert_within
from support.runs import run_counting
from support.structured import rounded


def _finite(array):
    return np.where(np.isfinite(array), array, 0)


class StructuredCase:
    """`kinds` are the generators of x, the weights and dy. Arrays here are channels-last."""

    def __init__(self, problem, dtype, kinds, rng):
        self.problem, self.dtype, self.kinds = problem, dtype, kinds
        of_x, of_weights, of_dy = kinds
        addend = [structured.ordinary] * problem.has_addend
        makers = zip(
            [of_x, *[of_weights] * problem.weights, *addend, of_dy], problem.shapes, strict=True
        )
        self.inputs = [rounded(make(rng, shape), dtype) for make, shape in makers]
        self.want = self._reference(self.inputs)
        self.allowed = self._allowed_errors()
        self.changes = [self._change(0, 0, rng), self._change(-1, 1, rng)]

    def _reference(self, inputs):
        with np.errstate(all="ignore"):
            return [np.asarray(a, np.float64) for a in self.problem.reference(*inputs)]

    def _allowed_errors(self):
        """A share of the summed magnitudes of each result's own terms: none if those are zeros."""
        sizes = [abs(_finite(np.float64(a))) for a in self.inputs]
        if self.problem.selects:
            sizes[0] = self.inputs[0]
        share = 1e-13 if self.dtype == "float64" else WINDOW_ERROR
        if self.problem.weights == 2:
            # What lies between the two steps is rounded, perhaps the other way than in `want`.
            share += float(jnp.finfo(self.dtype).eps)
        allowed = [share * abs(_finite(a)) for a in self._reference(sizes)]
        if self.problem.copies:
            allowed[0] *= 0
        if self.problem.weights and self.problem.has_addend:
            # The bias of a blank window is not rounded.
            sizes[-2] = 0 * sizes[-2]
            allowed[0] *= self._reference(sizes)[0] > 0
        return allowed

    def _spoilt(self, kernels):
        """Where results may be NaN though they need not be: on the CPU's kernels, nowhere.

        Elsewhere a weight gradient may multiply padding, so a NaN or inf can spoil all taps of its
        channel. XLA's also spreads one in dy to the same filter of every group.
        In float64, XLA makes a grouped layer a dense one with zero weights.
        """
        problem, spoilt = self.problem, [np.zeros(a.shape, bool) for a in self.want]
        if not problem.weights or (kernels and not (emulating() or on_gpu())):
            return spoilt
        x, dy = self.inputs[0], self.inputs[-1]
        groups = problem.options.get("groups", x.shape[-1])
        if not kernels and groups > 1 and self.dtype == "float64":
            marked = [np.where(np.isfinite(a).all(-1, keepdims=True), a, np.nan) for a in (x, dy)]
            results = self._reference([marked[0], *self.inputs[1:-1], marked[1]])
            # Of a separable layer, the second step's dw reads what the first has spoilt.
            for place in (0, 1, 3)[: 1 + problem.weights]:
                spoilt[place] = np.isnan(results[place])
        if problem.passes[0] == "conv_input_grad":
            x, dy = dy, x
        if problem.weights == 2:
            # The first step's dy is what the second hands back.
            mixer = np.float64(self.inputs[2]).reshape(self.inputs[2].shape[-2:])
            with np.errstate(invalid="ignore"):
                dy = rounded(np.float64(dy) @ mixer.T, self.dtype)
        inputs, filters = (
            ~np.isfinite(a).all(tuple(range(a.ndim - 1))).reshape(groups, -1) for a in (x, dy)
        )
        if not kernels:
            filters |= filters.any(0)
        spoilt[2] |= (inputs.T[..., None] | filters).reshape(spoilt[2].shape[-2:])
        return spoilt

    def _change(self, place, result, rng):
        """Inputs with NaN in a block of x or dy, and the part of y or dx that it does not reach."""
        inputs = list(self.inputs)
        block = structured.box(rng, inputs[place].shape)
        inputs[place] = np.where(block, rounded(np.nan, self.dtype), inputs[place])
        return inputs, ~np.isnan(self._reference(inputs)[result])

    def _run(self, function, inputs, channels_first):
        results, runs = run_counting(function, *self.problem.laid_out(inputs, channels_first))
        return [np.asarray(a) for a in results], set(runs)

    def _as_results(self, arrays, channels_first):
        y, *gradients = arrays
        *gradients, y = self.problem.laid_out([*gradients, y], channels_first)
        return [y, *gradients]

    def check(self, function, channels_first):
        """`function` gives y and the gradients. Returns the kernels that it ran."""
        problem = self.problem
        got, kernels = self._run(function, self.inputs, channels_first)
        context = f"{[kind.__name__ for kind in self.kinds]} {kernels}"
        allowed = list(self.allowed)
        # For y, dx and dw: whether Winograd's method was chosen.
        mixing = [f"{name}/winograd" in kernels for name in problem.passes] + [False]
        if any(mixing):
            x, w, _, dy = (abs(_finite(np.float64(a))) for a in self.inputs)
            for place, scale in enumerate(problem.window_scales(x, w, dy)):
                if mixing[place]:
                    allowed[place] = np.maximum(allowed[place], WINDOW_ERROR * scale)
            if mixing[2]:
                largest = abs(_finite(self.want[2])).max()
                allowed[2] = np.maximum(allowed[2], WINOGRAD_ERROR * largest)

        expected = (self._as_results(a, channels_first) for a in (self.want, allowed))
        spoilt = self._as_results(self._spoilt(kernels), channels_first)
        for place, (a, want, error, unsure) in enumerate(zip(got, *expected, spoilt, strict=True)):
            where = f"in result {place} of {context}"
            judged = ~(unsure & np.isnan(a))
            assert_within(a[judged], want[judged], error[judged], where)

        for place, (inputs, untouched) in enumerate(self.changes):
            # Winograd's tiles may change method, and have tests of their own.
            if not mixing[place]:
                move = problem.to_channels_first[place - 1]
                mask = move(untouched) if channels_first else untouched
                after = self._run(function, inputs, channels_first)[0][place]
                assert_same_bits(after, got[place], mask, f"in result {place} of {context}")
        return kernels
