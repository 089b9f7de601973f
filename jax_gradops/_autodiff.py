"""Decides whether an operator runs under its `custom_vjp` or binds its primitives bare."""

import contextlib
from collections.abc import Iterator

import jax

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


def uses_custom_vjp(*operands: jax.Array | None) -> bool:
    """Whether an operator called now on `operands` should go through its `custom_vjp`."""
    # For grad(vmap(f)), custom_vjp would compute a weight gradient per example and then add them
    # up; the bare primitives compute the sum directly. Only speed and memory hang on this guess.
    mapped = any(hasattr(operand, "batch_dim") for operand in operands)
    return not (_forward_mode.value or mapped)
