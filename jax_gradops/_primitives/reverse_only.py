"""Makes forward mode through a `custom_vjp` raise an error that names `forward_mode()`.

When JAX differentiates a `custom_vjp`, it cannot yet tell the two modes apart. So it passes the
tangents to a primitive that reverse mode transposes away, and that raises if it ever has to run.
We put a primitive that does the same just before JAX's, so that our error is the one raised.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_gradops._backend.ffi import PREFIX

# Both return their operands.
_arrays_p = Primitive(PREFIX + "reverse_only")
_tangents_p = Primitive(PREFIX + "reverse_only_tangents")


def reverse_only(arrays: Any) -> Any:
    """The tree `arrays` unchanged, for a `custom_vjp` to take.

    They go through together, so that the derivative that removes the `custom_vjp` removes this
    too. Forward mode over reverse mode then works, whichever arrays each of them follows.
    """
    leaves, tree = jax.tree.flatten(arrays)
    return jax.tree.unflatten(tree, _arrays_p.bind(*leaves))


def _refuse(*_: Any) -> NoReturn:
    raise TypeError(
        "jax.jvp, jax.jacfwd and jax.linearize cannot pass through the custom_vjp of a jax_gradops "
        "operator. Call them inside `with jax_gradops.forward_mode():`."
    )


def _jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Sequence[Any], list[Any]]:
    nonzero = iter(_tangents_p.bind(*(t for t in tangents if not isinstance(t, ad.Zero))))
    return primals, [t if isinstance(t, ad.Zero) else next(nonzero) for t in tangents]


def _transpose(cotangents: Sequence[Any], *tangents: Any) -> list[Any]:
    pairs = zip(cotangents, tangents, strict=True)
    return [cotangent if ad.is_undefined_primal(t) else None for cotangent, t in pairs]


def _batch(_: Any, arrays: Sequence[Any], dims: Sequence[int | None]) -> tuple[Any, Any]:
    return _arrays_p.bind(*arrays), dims


def _batch_tangents(_: Any, tangents: Sequence[Any], dims: Sequence[int | None]) -> tuple[Any, Any]:
    if any(dim is not None for dim in dims):
        _refuse()
    return _tangents_p.bind(*tangents), dims


for _primitive in (_arrays_p, _tangents_p):
    _primitive.multiple_results = True
    _primitive.def_abstract_eval(lambda *types: types)

_arrays_p.def_impl(lambda *arrays: arrays)
mlir.register_lowering(_arrays_p, lambda _, *arrays: arrays)
batching.fancy_primitive_batchers[_arrays_p] = _batch
ad.primitive_jvps[_arrays_p] = _jvp
# `jax.linear_transpose` takes no derivative first.
ad.primitive_transposes[_arrays_p] = _transpose

_tangents_p.def_impl(_refuse)
mlir.register_lowering(_tangents_p, _refuse)
batching.fancy_primitive_batchers[_tangents_p] = _batch_tangents
ad.primitive_jvps[_tangents_p] = _refuse
ad.primitive_transposes[_tangents_p] = _transpose
