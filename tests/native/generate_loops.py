"""Compiles the loops that generated_loops.cc prints into one object, for this CPU or another.

usage: generated_loops COUNT | python generate_loops.py OBJECT
"""

import sys
import types
from pathlib import Path

from llvmlite import binding as llvm

# Empty packages, since the real ones would need JAX and a build.
for package in ("jax_gradops", "jax_gradops._ops", "jax_gradops._ops.loop"):
    sys.modules[package] = types.ModuleType(package)
    sys.modules[package].__path__ = [str(Path(__file__).parents[2] / package.replace(".", "/"))]

from jax_gradops._ops.loop.llvm_ir import FUNCTION, module_for  # noqa: E402
from jax_gradops._ops.loop.registers import TARGETS  # noqa: E402


def main(path):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    whole = llvm.parse_assembly("")
    for line in sys.stdin:
        name, *steps = line.split(",")
        trace = [(step.split()[0], list(map(int, step.split()[1:]))) for step in steps]
        isa = name.partition("_")[0]
        text = module_for(trace, TARGETS[isa])
        whole.link_in(llvm.parse_assembly(text.replace(f"@{FUNCTION}(", f"@{name}(")))
    host = llvm.get_process_triple()
    target = llvm.Target.from_triple(host.replace("x86_64", "aarch64") if isa == "neon" else host)
    machine = target.create_target_machine(reloc="pic", codemodel="small")
    Path(path).write_bytes(machine.emit_object(whole))


if __name__ == "__main__":
    main(sys.argv[1])
