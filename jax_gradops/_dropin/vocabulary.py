"""The primitives, parameters and values that `enable()` understands. All else stays with XLA."""

import warnings
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive

from jax_gradops._core.jax_internals import is_written_by_jax
from jax_gradops._dropin.jaxprs import unwrapped

# Whether a parameter's value is understood.
Test = Callable[[Any], bool]


def _any(value: Any) -> bool:
    return True


def _none(value: Any) -> bool:
    return value is None


def _no_algorithm(precision: Any) -> bool:
    return precision is None or (
        isinstance(precision, tuple) and all(isinstance(p, lax.Precision) for p in precision)
    )


def _no_tolerance(accuracy: Any) -> bool:
    """JAX's own derivative of `erfc` asks for the highest, which on a CPU is the usual `exp`."""
    return accuracy is None or isinstance(accuracy, lax.AccuracyMode)


def _before_xla(inline: Any) -> bool:
    return isinstance(inline, bool) or inline.name in ("AUTO", "JAX_EARLY", "JAX_LATE")


def _no_sampler(closed: Any) -> bool:
    """XLA keeps the arithmetic of `jax.random`'s functions, so that they give the same bits."""
    return not is_sampler(unwrapped(closed))


def is_sampler(jaxpr: Any) -> bool:
    dtypes = (getattr(value.aval, "dtype", bool) for value in jaxpr.invars)
    return is_written_by_jax(jaxpr) and any(
        jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) for dtype in dtypes
    )


def _taking(names: str = "", **tests: Test) -> dict[str, Test]:
    return dict.fromkeys(names.split(), _any) | tests


_WINDOW = "window_dimensions window_strides padding"
_DILATED_WINDOW = f"{_WINDOW} base_dilation window_dilation"
_SCATTER = "update_jaxpr dimension_numbers indices_are_sorted unique_indices mode out_sharding"

# Primitives by name, and their parameters in any supported release of JAX.
_ELEMENTWISE = {
    "add add_any sub div neg abs sign max min clamp square one_minus_square fmuladd polynomial "
    "pow erf eq ne lt le gt ge is_finite and or not select_n": _taking(),
    "mul": _taking(out_dtype=_none),
    "integer_pow": _taking("y"),
    "exp": _taking(accuracy=_no_tolerance),
    "expm1 log log1p logistic tanh erfc sqrt rsqrt": _taking(accuracy=_none),
    "convert_element_type": _taking("new_dtype weak_type sharding"),
    "bitcast_convert_type": _taking("new_dtype"),
}
_MOVES = {
    "copy stop_gradient": _taking(),
    "name": _taking("name"),
    "pvary": _taking("axes"),
    "reshape": _taking("new_sizes dimensions sharding"),
    "squeeze rev": _taking("dimensions"),
    "broadcast_in_dim": _taking("shape broadcast_dimensions sharding"),
    "transpose": _taking("permutation"),
    "stack": _taking("axis"),
    "slice": _taking("start_indices limit_indices strides"),
    "pad": _taking("padding_config"),
    "concatenate": _taking("dimension"),
    "split": _taking("sizes axis"),
    "tile": _taking("reps"),
    "iota": _taking("dtype shape dimension sharding"),
}
_SUMS = {
    "reduce_sum": _taking("axes out_sharding", reduction_order=_none),
    "reduce_max": _taking("axes out_sharding", reduction_order=_none),
    "cumsum": _taking("axis reverse"),
    "scatter-add scatter-sub": _taking(_SCATTER, update_consts=lambda consts: not consts),
    "dot_general": _taking(
        "dimension_numbers preferred_element_type out_sharding",
        precision=_no_algorithm,
        reduction_order=_none,
    ),
}
_WINDOWS = {
    "conv_general_dilated": _taking(
        "window_strides padding lhs_dilation rhs_dilation dimension_numbers feature_group_count "
        "batch_group_count precision preferred_element_type out_sharding"
    ),
    "reduce_window_sum reduce_window_max reduce_window_min": _taking(_DILATED_WINDOW),
    "reduce_window": _taking(f"{_DILATED_WINDOW} jaxpr consts"),
    "select_and_scatter_add": _taking(f"{_WINDOW} select_prim"),
    "select_and_gather_add": _taking(f"{_DILATED_WINDOW} select_prim"),
}
_CALLS = {
    "jit": _taking(
        "name in_shardings out_shardings in_layouts out_layouts donated_invars ctx_mesh "
        "keep_unused compiler_options_kvs",
        jaxpr=_no_sampler,
        inline=_before_xla,
    ),
    "closed_call eval_jaxpr": _taking("call_jaxpr"),
    "custom_jvp_call": _taking("call_jaxpr jvp_jaxpr_fun num_consts symbolic_zeros"),
    "custom_vjp_call": _taking(
        "call_jaxpr fwd_jaxpr_thunk bwd out_trees num_consts symbolic_zeros"
    ),
    "remat2": _taking("jaxpr prevent_cse differentiated policy"),
    "scan": _taking("jaxpr length reverse unroll num_consts num_carry ft_in ft_out"),
    "while": _taking("cond_jaxpr cond_nconsts body_jaxpr body_nconsts"),
    "cond": _taking("branches branches_platforms"),
    "shard_map": _taking("jaxpr mesh in_specs out_specs check_vma newly_manual_axes"),
}
PARAMETERS: dict[str, dict[str, Test]] = {
    name: tests
    for group in (_ELEMENTWISE, _MOVES, _SUMS, _WINDOWS, _CALLS)
    for names, tests in group.items()
    for name in names.split()
}
MOVES = frozenset(name for names in _MOVES for name in names.split())


def is_understood(primitive: Primitive, params: Mapping[str, Any]) -> bool:
    tests = PARAMETERS.get(primitive.name)
    if tests is None:
        return False
    for name, value in params.items():
        if name not in tests:
            _warn_of_new_parameter(primitive.name, name)
            return False
        if not tests[name](value):
            return False
    return True


@cache
def _warn_of_new_parameter(primitive: str, parameter: str) -> None:
    warnings.warn(
        f"jax_gradops does not know the parameter {parameter} that jax {jax.__version__} gives to "
        f"{primitive}, and leaves such operations to XLA. Upgrade jax_gradops for its full speed.",
        RuntimeWarning,
        stacklevel=1,
    )
