"""Includes point only downwards, as docs/architecture.md describes."""

import re

from support.paths import ROOT

NATIVE = ROOT / "xla_ffi"
SYSTEM = ("sys/", "sanitizer/")
# Each layer of the CPU backend may include itself and those before it.
CPU_LAYERS = ("cpu/runtime/", "cpu/simd/", "cpu/gemm/", "cpu/reduce/")
# An instruction set holds its matrix products, and the module has two hooks for tests.
EXCEPTIONS = {
    ("cpu/runtime/isa.cc", "cpu/gemm/gemm.h"),
    ("cpu/module.cc", "ops/conv/cpu/kernel_table.h"),
    ("cpu/module.cc", "ops/loop/cpu/generated.h"),
}


def may_include(source, header):
    if header.startswith(("common/", *SYSTEM)):
        return True
    if header.startswith(("boundary/", "xla/", "nanobind/")):
        return source.startswith("boundary/") or source.endswith("/module.cc")
    match source.split("/"):
        case ["cpu", "module.cc"]:
            return header.startswith("cpu/")
        case ["cpu", layer, _]:
            return header.startswith(CPU_LAYERS[: CPU_LAYERS.index(f"cpu/{layer}/") + 1])
        case ["cuda", _]:
            return header.startswith("cuda/")
        case ["ops", family, *rest]:
            backend = (f"{rest[0]}/", f"ops/{family}/{rest[0]}/") if len(rest) > 1 else ()
            is_link = family == "product_chain" and header.startswith("ops/loop/")
            is_own = header.startswith(backend) or header.rpartition("/")[0] == f"ops/{family}"
            return is_own or is_link
    return False


def test_includes_point_downwards_and_no_family_knows_another():
    includes = {
        (path.relative_to(NATIVE).as_posix(), header)
        for suffix in ("h", "cc", "cu")
        for path in NATIVE.rglob(f"*.{suffix}")
        for header in re.findall(r'^#include [<"](.+/.+)[>"]', path.read_text("utf-8"), re.M)
    }
    assert {pair for pair in includes if not may_include(*pair)} == EXCEPTIONS
