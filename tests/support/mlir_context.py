"""JAX makes an MLIR context for each program, which is a tenth of the time of a small test."""

import functools

from jax._src.interpreters import mlir

_make = mlir.make_ir_context


def share_mlir_context():
    """Until the next call, which frees what it has gathered."""
    mlir.make_ir_context = functools.cache(_make)
