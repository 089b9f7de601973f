"""Compiles loops' bodies as they are lowered, and hands the code to the handler.

A body that the handler does not find, as in an exported program, is interpreted to the same bits.
"""

import os
import platform
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

from jax_gradops._backend.ffi import plain_types
from jax_gradops._backend.native import cpu
from jax_gradops._ops.loop import llvm_ir
from jax_gradops._ops.loop.code import Attributes
from jax_gradops._ops.loop.registers import TARGETS

# Beyond this many functions, that which has not run for the longest goes. A network needs tens.
MOST_FUNCTIONS = 2048

_lock = threading.Lock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)
# By the handler's key, what owns the code.
_engines: dict[bytes, Any] = {}


def generate(loop: Attributes, operands: Sequence[Any], results: Sequence[Any]) -> None:
    isa, key, trace = cpu.describe_loop(plain_types(operands), plain_types(results), loop.given())
    with _lock:
        if cpu.has_loop_function(key):
            return
        is_generic = isa == "baseline" and platform.machine() != "x86_64"
        target = TARGETS["generic" if is_generic else isa.removesuffix("bf16")]
        _engines[key] = _loaded(_compiled(llvm_ir.module_for(trace, target)))
        cpu.add_loop_function(key, _engines[key].get_function_address(llvm_ir.FUNCTION))
    keep(MOST_FUNCTIONS)


def keep(count: int) -> None:
    """Frees the code of all but this many functions, and of none that is running."""
    with _lock:
        for key in cpu.keep_loop_functions(count):
            _engines.pop(key).close()


@cache
def _llvm() -> Any:
    # Late, since it is large, and many programs have no loop.
    from llvmlite import binding  # type: ignore[import-untyped]

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


def _new_machine() -> Any:
    target = _llvm().Target.from_triple(_llvm().get_process_triple())
    return target.create_target_machine(jit=True)


# One that has compiled anything holds large tables, so it is shared.
_machine = cache(_new_machine)


def _compiled(text: str) -> bytes:
    # LLVM's global context would keep every constant for ever.
    with _llvm().create_context() as context, _llvm().parse_assembly(text, context) as module:
        return _machine().emit_object(module)


def _loaded(code: bytes) -> Any:
    llvm = _llvm()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine
