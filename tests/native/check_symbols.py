"""Shows that no AVX code can run before it has been chosen: check_symbols.py BUILD_FOLDER."""

import re
import subprocess
import sys
from pathlib import Path

INSTRUCTION_SETS = ("avx2", "avx512")


def output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def leaks(objects, namespace):
    """What baseline code could reach: start-up code, or a symbol that it might define too."""
    if re.search(r"\.(init_array|ctors)", output("objdump", "--section-headers", *objects)):
        yield f"{namespace} has a static constructor"
    names = output("nm", "--defined-only", "--extern-only", "-C", "-j", *objects).splitlines()
    assert f"gradops::{namespace}::kIsa" in names
    # The compiler's reference to the unwinder is data.
    yield from (n for n in names if f"gradops::{namespace}::" not in n and "DW.ref." not in n)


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
    found += [name for name in users if not re.search(r"gradops::avx(2|512)::", name)]
    print(f"{len(users)} functions use AVX; {len(found)} leak", *found, sep="\n")
    return bool(found) or not users


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
