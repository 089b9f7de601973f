"""Reads registers, occupancy and instructions per byte from the CUDA extension's machine code."""

import argparse
import importlib.util
import re
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from jax_gradops._tools.tables import Table

METHOD = """\
Estimates from the sm_90 machine code; nothing is run.
Occupancy is the share of a multiprocessor's 2,048 threads that its 65,536 registers allow.
A stencil's thread runs its main loop once for each step of a segment and of the halo above it,
and all other instructions once; that of a 1-D layer runs it 8 times. Every branch counts as
taken, even the one for rows that fill no whole packs. That total is divided by the bytes
of the thread's own inputs, results and winners. An H100 issues about 10 thread-instructions in
the time that it moves a byte, so a kernel that needs more cannot reach the speed of a copy."""

_TYPES = {"float": "float32", "double": "float64", "BFloat16": "bfloat16", "Float16": "float16"}
# By operation, and whether its stencil is transposed.
_PASSES = {
    ("Depthwise", False): "depthwise",
    ("Depthwise", True): "depthwise dx",
    ("DepthwiseGrad", False): "depthwise dw",
    ("DepthwiseBackward", True): "depthwise dx+dw",
    ("Max", False): "max pool",
    ("Scatter", True): "max pool dx",
    ("Average", False): "avg pool",
    ("Average", True): "avg pool dx",
}
_STENCIL = re.compile(
    r"(\w+)Stencil<(\w+), Stencil<(\d+), (\d+), (\w+), Tuning<(\d+), (\d+), (\d+), (\d+)>, (\d+)>"
)
_LINE = re.compile(r"DepthwiseLine<\w+, Line<(\d+), (\d+), (\d+), (\w+)>, (\w+)>")
# The runs that a thread of a 1-D layer takes on a large array.
_ROUNDS = 8


class Kernel(NamedTuple):
    symbol: str
    name: str
    registers: int
    stack_bytes: int  # Spilled registers, and arrays that did not stay in registers.

    @property
    def dtype(self) -> str:
        """Kernels that only copy name no float type."""
        found = set(re.findall(r"\w+", self.name))
        return next((_TYPES[name] for name in reversed(_TYPES) if name in found), "bits")

    @property
    def occupancy(self) -> float:
        # Each quarter of a multiprocessor gives whole warps their registers, 8 to a thread.
        return min(512 // (-(-self.registers // 8) * 8), 16) / 16

    @property
    def element_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2


class Estimate(NamedTuple):
    kernel: Kernel
    operation: str
    window: str
    stride: int
    instructions_per_byte: float


def _run(*command: str | Path, cwd: str | None = None) -> str:
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=True).stdout


def read_kernels(binary: str) -> list[Kernel]:
    table = _run("cuobjdump", "--gpu-architecture", "sm_90", "-res-usage", binary)
    usage = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", table)
    if not usage:
        raise SystemExit(f"{binary} has no code for sm_90: build it with CUDAARCHS=90")
    symbols = "\n".join(symbol for symbol, *_ in usage)
    names = subprocess.check_output("c++filt", input=symbols, text=True)
    names = re.sub(r"(\w+|\(anonymous namespace\))::", "", names)
    return [
        Kernel(symbol, name, int(registers), int(stack))
        for (symbol, registers, stack), name in zip(usage, names.splitlines(), strict=True)
    ]


def count_instructions(listing: str) -> tuple[int, int]:
    """Those of a kernel's main loop, the longest that holds no other; and all the rest."""
    code: list[str] = []
    labels, loops = {}, []
    for label, text in re.findall(r"(\.L_\w+):|/\*[0-9a-f]{4,}\*/\s+(?!\s|NOP)(.*?);", listing):
        if label:
            labels[label] = len(code)
            continue
        to = re.search(r"BRA.*`\((\S+)\)", text)
        if to and labels.get(to[1], len(code)) < len(code):
            loops.append((labels[to[1]], len(code)))
        code.append(text)
    innermost = [a for a in loops if not any(a[0] <= b[0] and b[1] < a[1] for b in loops)]
    inside = max(end + 1 - begin for begin, end in innermost)
    return inside, len(code) - inside


def is_stencil(kernel: Kernel) -> bool:
    return bool(_STENCIL.search(kernel.name) or _LINE.search(kernel.name))


def _disassemble(binary: str, symbols: Container[str]) -> Iterator[tuple[str, str]]:
    """Each symbol and its listing. cuobjdump would take a second to start again for each one."""
    with tempfile.TemporaryDirectory() as folder:
        _run("cuobjdump", "--extract-elf", "all", Path(binary).resolve(), cwd=folder)
        for cubin in Path(folder).glob("*.sm_90.cubin"):
            table = re.findall(r"(\d+):.* FUNC .* (\S+)", _run("readelf", "-sW", cubin))
            if places := [place for place, symbol in table if symbol in symbols]:
                text = _run("nvdisasm", "--print-code", "-fun", ",".join(places), cubin)
                for listing in text.split("\n.text.")[1:]:
                    yield listing.partition(":")[0], listing


def estimate_stencils(binary: str, kernels: Sequence[Kernel]) -> list[Estimate]:
    stencils = {kernel.symbol: kernel for kernel in kernels if is_stencil(kernel)}
    estimates = []
    for symbol, listing in _disassemble(binary, stencils):
        kernel, counts = stencils[symbol], count_instructions(listing)
        if parts := _STENCIL.search(kernel.name):
            estimates.append(_of_stencil(kernel, parts, *counts))
        elif parts := _LINE.search(kernel.name):
            estimates.append(_of_line(kernel, parts, *counts))
    return sorted(estimates, key=lambda row: (*row[1:4], row.kernel.dtype))


def _of_stencil(kernel: Kernel, parts: re.Match[str], loop: int, rest: int) -> Estimate:
    size, stride, strip, pack, ahead, steps, depth = map(int, parts.group(3, 4, *range(6, 11)))
    # The loop is unrolled by the number of steps that are loaded ahead.
    instructions = rest + loop / max(ahead, 1) * (steps + (size - 1) // stride)
    rank, inputs = 2 if depth == 1 else 3, 2 if parts[1] == "DepthwiseBackward" else 1
    output_bytes = (1 + inputs * stride**rank) * kernel.element_bytes
    output_bytes += parts[1] in ("Max", "Scatter")
    operation, window = _PASSES[parts[1], parts[5] == "true"], "x".join([str(size)] * rank)
    per_byte = instructions / (steps * strip * pack * output_bytes)
    return Estimate(kernel, operation, window, stride, per_byte)


def _of_line(kernel: Kernel, parts: re.Match[str], loop: int, rest: int) -> Estimate:
    taps, run, pack = map(int, parts.group(1, 2, 3))
    channels_first, gradients = (flag == "true" for flag in parts.group(4, 5))
    cells = run * (1 if channels_first else pack) * (3 if gradients else 2)
    operation = f"1-D {'NCW' if channels_first else 'NWC'}{' dx+dw' * gradients}"
    per_byte = (rest / _ROUNDS + loop) / (cells * kernel.element_bytes)
    return Estimate(kernel, operation, str(taps), 1, per_byte)


def installed_extension() -> str:
    spec = importlib.util.find_spec("jax_gradops._cuda")
    if spec is None or spec.origin is None:
        raise SystemExit("this build of jax_gradops has no CUDA extension")
    return spec.origin


def _resources(kernels: Sequence[Kernel]) -> list[str]:
    worst = max(kernels, key=lambda kernel: kernel.registers)
    stack = max(kernel.stack_bytes for kernel in kernels)
    return [str(worst.registers), str(stack), f"{worst.occupancy:.0%}"]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.analyse", description=__doc__)
    parser.add_argument("binary", nargs="?", help="(default: the installed extension)")
    parser.add_argument("--markdown", action="store_true", help="print Markdown tables")
    options = parser.parse_args(argv)
    binary = options.binary or installed_extension()
    kernels = read_kernels(binary)
    columns = ("registers", "stack, bytes", "occupancy")

    labels = {"stencil": 20, "window": 7, "stride": 6, "dtype": 8}
    table = Table([*labels.items(), *columns, "instructions/byte"], options.markdown)
    print(METHOD, "", table.header(), sep="\n")
    for kernel, operation, window, stride, per_byte in estimate_stencils(binary, kernels):
        cells = [operation, window, str(stride), kernel.dtype, *_resources([kernel])]
        print(table.row([*cells, f"{per_byte:.1f}"]))

    others = defaultdict(list)
    for kernel in kernels:
        if not is_stencil(kernel):
            family = re.findall(r"kernel_entry<(?:EachItem<\w+, )?(\w+)", kernel.name)[0]
            others[family, kernel.dtype].append(kernel)
    table = Table([("kernel", 16), ("dtype", 8), *columns], options.markdown)
    print("", "The other kernels, each by its largest variant:", "", table.header(), sep="\n")
    for key, variants in sorted(others.items()):
        print(table.row([*key, *_resources(variants)]))


if __name__ == "__main__":
    main()
