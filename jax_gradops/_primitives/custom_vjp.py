"""The operators' `custom_vjp`s, and when they bind their primitives bare instead."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from jax_gradops._core.jax_internals import is_mapped
from jax_gradops._core.options import Options
from jax_gradops._primitives.reverse_only import reverse_only

# Part of jit's cache key, so that a function traced in one mode is not reused in the other.
_forward_mode = jax.make_user_context(default_value=False)


@contextlib.contextmanager
def forward_mode() -> Iterator[None]:
    """Makes `jax.jvp`, `jax.jacfwd` and `jax.linearize` work on the operators called inside.

    `jax.custom_vjp` forbids forward mode, so here the operators bind their primitives without
    it. The kernels are the same, and reverse mode still works. It affects this thread only.

    >>> import jax, jax.numpy as jnp, jax_gradops as jg
    >>> x = jnp.array([[1.0], [3.0]])
    >>> with jg.forward_mode():
    ...     y, tangent = jax.jvp(lambda x: jg.max_pool(x, (2,)), (x,), (10 * x,))
    >>> y.item(), tangent.item()
    (3.0, 30.0)
    """
    with _forward_mode(True):
        yield


class Rule(NamedTuple):
    """One function of the options and arrays, without and with its `custom_vjp`."""

    bare: Callable[..., Any]
    with_vjp: Callable[..., Any]

    def chosen_for(self, *operands: Any) -> Callable[..., Any]:
        """The form in which an operator called now on `operands` should use it."""
        # For grad(vmap(f)), custom_vjp would compute a weight gradient per example and then add
        # them up; the bare primitives compute the sum directly. Only speed and memory depend
        # on this guess.
        mapped = any(map(is_mapped, operands))
        return self.bare if _forward_mode.value or mapped else self.with_vjp


def make_rule(
    bare: Callable[..., Any],
    save: Callable[..., Any],
    backward: Callable[..., Any],
    static: int = 1,
) -> Rule:
    """`save` and `backward` are the `custom_vjp`'s rules; `static` leading arguments are static."""
    custom = jax.custom_vjp(bare, nondiff_argnums=tuple(range(static)))
    custom.defvjp(save, backward, symbolic_zeros=True)

    def with_vjp(*arguments: Any) -> Any:
        return custom(*arguments[:static], *reverse_only(arguments[static:]))

    return Rule(bare, with_vjp)


def saved_if(wanted: bool, array: jax.Array) -> jax.Array:
    """A residual: a stack of the one `array`, or of none if nobody asked for its gradient.

    None cannot mark those: JAX keeps one residual structure per traced call, and would mix them
    up when a cached trace is differentiated in different arguments.
    """
    return array[None] if wanted else jnp.zeros(0)


def linear_rule(forward: Callable[..., jax.Array], transposed: Callable[..., jax.Array]) -> Rule:
    """For `forward(options, x, *indices)`, which is linear in `x`."""

    def save(options: Options, *operands: CustomVJPPrimal) -> tuple[jax.Array, list[jax.Array]]:
        x, *indices = (operand.value for operand in operands)
        return forward(options, x, *indices), indices

    def backward(options: Options, indices: list[jax.Array], dy: Any) -> tuple[Any, ...]:
        dx = None if isinstance(dy, SymbolicZero) else transposed(options, dy, *indices)
        return dx, *(None for _ in indices)

    return make_rule(forward, save, backward)


def maximum_rule(
    values: Callable[..., jax.Array],
    values_and_winners: Callable[..., Sequence[jax.Array]],
    scatter: Callable[..., jax.Array],
) -> Rule:
    """For a max pool. It maps `(options, with_winners, x)` to `y` and the winners or None."""

    def bare(options: Options, with_winners: bool, x: jax.Array) -> tuple[jax.Array, Any]:
        y, winners = values_and_winners(options, x) if with_winners else (values(options, x), None)
        return y, winners

    def save(options: Options, with_winners: bool, x: CustomVJPPrimal) -> tuple[Any, jax.Array]:
        y, winners = values_and_winners(options, x.value)
        return (y, winners if with_winners else None), winners

    def backward(options: Options, _: bool, winners: jax.Array, cotangents: Any) -> tuple[Any]:
        dy = cotangents[0]
        return (None if isinstance(dy, SymbolicZero) else scatter(options, dy, winners),)

    return make_rule(bare, save, backward, static=2)
