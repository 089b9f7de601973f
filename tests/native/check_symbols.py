"""Shows that no AVX code can run before it has been chosen: check_symbols.py BUILD_FOLDER."""

import re
import subprocess
import sys
from pathlib import Path

# In the order of the enum Build, after the baseline. The last has one microkernel only.
INSTRUCTION_SETS = ("avx2", "avx512", "dot")


def output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def belongs_to(namespace, symbol):
    """In the build's namespace, or the function that hands out its tables once it is chosen."""
    build = 1 + INSTRUCTION_SETS.index(namespace)
    is_table = "compiled_kernels<" in symbol and f"(gradops::Build){build}>" in symbol
    return is_table or f"gradops::{namespace}::" in symbol


def leaks(objects, namespace):
    """What baseline code could reach: start-up code, or a symbol that it might define too."""
    if re.search(r"\.(init_array|ctors)", output("objdump", "--section-headers", *objects)):
        yield f"{namespace} has a static constructor"
    names = output("nm", "--defined-only", "--extern-only", "-C", "-j", *objects).splitlines()
    assert any(f"gradops::{namespace}::" in name for name in names)
    # The compiler's reference to the unwinder is data.
    yield from (n for n in names if not belongs_to(namespace, n) and "DW.ref." not in n)


def functions_with_avx(program):
    """Every instruction with a VEX or EVEX prefix starts with v, or with k for masks."""
    listing = output("objdump", "--disassemble", "--no-show-raw-insn", "-C", program)
    for name, body in re.findall(r"^[0-9a-f]+ <(.*)>:\n((?:.+\n)*)", listing, re.MULTILINE):
        if re.search(r":\t[vk]", body):
            yield name


def main(folder):
    found = []
    for name in INSTRUCTION_SETS:
        found += leaks(list(folder.glob(f"CMakeFiles/kernels_{name}.dir/**/*.o")), name)
    users = list(functions_with_avx(folder / "driver"))
    found += [name for name in users if not any(belongs_to(isa, name) for isa in INSTRUCTION_SETS)]
    print(f"{len(users)} functions use AVX; {len(found)} leak", *found, sep="\n")
    return bool(found) or not users


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
