"""A complex pass as three real ones, by Gauss's trick, as JAX computes it too."""

from collections.abc import Callable

import jax
from jax import lax

from jax_gradops._ops.conv.options import ConvOptions


def in_real_parts(
    run: Callable[..., jax.Array],
    options: ConvOptions,
    a: jax.Array,
    b: jax.Array,
    *bias: jax.Array,
) -> jax.Array:
    shared = run(options, a.real + a.imag, b.real)
    real = shared - run(options, a.imag, b.real + b.imag, *(-own.real for own in bias))
    imaginary = shared + run(options, a.real, b.imag - b.real, *(own.imag for own in bias))
    return lax.complex(real, imaginary)
