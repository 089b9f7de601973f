"""Turns the takeover of `lax`'s convolutions and pools, and fusion, on and off."""

import contextlib
import threading
from collections.abc import Iterator

from jax_gradops._core import jax_internals
from jax_gradops._core.arguments import parse_flag
from jax_gradops._core.switches import Switches, switches, taking_over
from jax_gradops._dropin import rules
from jax_gradops._program import hook

_lock = threading.Lock()
# JAX holds our rules only while `enable()` or some `enabled()` block needs them.
_holders: set[object] = set()
_installed = contextlib.ExitStack()
_PROCESS = object()


def _parse(**flags: object) -> Switches:
    return Switches(**{name: parse_flag(name, value) for name, value in flags.items()})


def _hold(holder: object, chosen: Switches) -> None:
    with _lock:
        if not _holders:
            _installed.enter_context(rules.install())
            _installed.enter_context(hook.install())
        _holders.add(holder)
        if holder is _PROCESS:
            jax_internals.set_in_all_threads(True, chosen)


def _release(holder: object) -> None:
    with _lock:
        if holder is _PROCESS and holder in _holders:
            jax_internals.set_in_all_threads(False, Switches())
        _holders.discard(holder)
        if not _holders:
            _installed.close()


def enable(*, winograd: bool = True, fuse: bool = True) -> None:
    """Gives our kernels to every `lax` convolution and pool from now on, in all threads.

    Flax, Equinox and Keras models need no edit. Jitted functions that have already run compile
    again at their next call. What XLA does faster, and what the kernels cannot serve, stays with
    XLA; `explain` tells which. Each call replaces the options of the one before.

    Args:
        winograd: False rules out Winograd's method, for the operators and `jax_gradops.lax` too.
            On our kernels, a convolution then gives an example the same result and `dx`, bit for
            bit, in any batch.
        fuse: False takes over only convolutions and pools, one at a time. By default, a CPU
            program that has any also gets fused loops for its norms, activations and sums, and our
            matrix products for its dense layers.

    >>> import jax.numpy as jnp, jax_gradops as jg
    >>> from jax import lax
    >>> x, w = jnp.ones((8, 16, 32, 32)), jnp.ones((16, 16, 1, 1))
    >>> jg.enable()
    >>> [step.kernel for step in jg.explain(lax.conv, x, w, (1, 1), "SAME")]
    ['pointwise']
    >>> jg.disable()

    Raises:
        RuntimeError: If this version of JAX keeps its rules where jax_gradops cannot find them.
    """
    _hold(_PROCESS, _parse(winograd=winograd, fuse=fuse))


def disable() -> None:
    """Undoes `enable()` and its options. An `enabled()` block stays on until it ends.

    >>> import jax.numpy as jnp, jax_gradops as jg
    >>> from jax import lax
    >>> x, w = jnp.ones((8, 16, 32, 32)), jnp.ones((16, 16, 1, 1))
    >>> jg.enable()
    >>> jg.disable()
    >>> [step.route for step in jg.explain(lax.conv, x, w, (1, 1), "SAME")]
    ['xla']
    """
    _release(_PROCESS)


@contextlib.contextmanager
def enabled(*, winograd: bool = True, fuse: bool = True) -> Iterator[None]:
    """`enable()` for one block, in this thread only.

    Put it around the call of a jitted function. Inside one, it would end before JAX compiles.
    The options of the innermost block win over those of outer blocks and of `enable()`.

    >>> import jax.numpy as jnp, jax_gradops as jg
    >>> from jax import lax
    >>> x, w = jnp.ones((8, 16, 32, 32)), jnp.ones((16, 16, 1, 1))
    >>> with jg.enabled():
    ...     lax.conv(x, w, (1, 1), "SAME").max().item()
    16.0
    """
    holder, chosen = object(), _parse(winograd=winograd, fuse=fuse)
    _hold(holder, chosen)
    try:
        with taking_over(True), switches(chosen):
            yield
    finally:
        _release(holder)
