"""Reads the instructions of a compiled program from its text."""

import math
import re
from typing import NamedTuple

from jax_gradops._backend.ffi import PREFIX

_COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-permute")
# An instruction of XLA's, fused or not, is of the first kind that has one of its opcodes.
_KINDS_BY_OPCODES = {
    "communication": {name + part for name in _COLLECTIVES for part in ("", "-start", "-done")},
    "convolutions": {"convolution"},
    "matrix products": {"dot"},
    "reductions": {"reduce", "reduce-window", "select-and-scatter"},
    "element-wise": {"add", "subtract", "multiply", "divide", "maximum", "compare", "select"},
    "control flow": {"while", "conditional", "call"},
}
OTHER_KIND = "copies and the rest"

_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) \(.*?^}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"%(\S+) = (.+?) ([a-z][a-z0-9-]*)\((.*)")
_ARRAY = re.compile(r"\b([a-z]\w*)\[([\d,]*)\]")
_DTYPES = {"f": "float", "bf": "bfloat", "s": "int", "u": "uint", "c": "complex", "pred": "bool"}


class Array(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


class Instruction(NamedTuple):
    name: str
    # One of the kinds above, or the name of our operation.
    kind: str
    # JAX's name stack, and the primitive that the instruction came from. XLA's own have neither.
    stack: str = ""
    primitive: str = ""
    operands: tuple[Array, ...] = ()
    results: tuple[Array, ...] = ()
    # For a call of one of our handlers: its target, and its attributes in MLIR's syntax.
    target: str | None = None
    attributes: str = "{}"
    # Its own, or those of all that it fuses.
    opcodes: frozenset[str] = frozenset()
    # The names of its operands, and of the loop, branch or call that it is in.
    inputs: tuple[str, ...] = ()
    caller: str = ""
    # If XLA multiplies a batch of matrices in it: how many elements that product's arrays have.
    batched_sizes: tuple[int, ...] = ()


def module_name(program: str) -> str:
    return _find(r"HloModule ([^\s,]+)", program)


def parse_instructions(program: str) -> dict[str, Instruction]:
    """Each comes after its operands, and after the instructions in its bodies."""
    bodies = {match[1]: _INSTRUCTION.findall(match[0]) for match in _COMPUTATION.finditer(program)}
    lines = [line for body in bodies.values() for line in body]
    types = {name: _arrays(result) for name, result, _, _ in lines}
    callers = {
        inner[0]: name
        for name, _, opcode, rest in lines
        if opcode in _KINDS_BY_OPCODES["control flow"]
        for body in _names(rest.partition(")")[2])
        for inner in bodies.get(body, ())
    }

    def batched_sizes(name: str, _: str, opcode: str, rest: str) -> tuple[int, ...]:
        if opcode != "dot" or "lhs_batch_dims" not in rest:
            return ()
        return sizes_of(*(types[own][0] for own in (name, *_names(rest.partition(")")[0]))))

    def instruction(name: str, result: str, opcode: str, rest: str) -> Instruction:
        fused = bodies.get(_find(r"calls=%([^\s,]+)", rest), [])
        parts = fused or [(name, result, opcode, rest)]
        opcodes = frozenset(part[2] for part in parts)
        kind = next((kind for kind, own in _KINDS_BY_OPCODES.items() if own & opcodes), OTHER_KIND)
        # A fusion is named after its last part, though a product would take most of its time.
        products = (inner[3] for inner in fused if inner[2] in ("convolution", "dot"))
        texts = (*products, rest, *(inner[3] for inner in reversed(fused)))
        path = next(filter(None, map(_op_name, texts)), "")
        stack, _, primitive = path.rpartition("/")
        inputs = _names(rest.partition(")")[0])
        operands = tuple(array for operand in inputs for array in types.get(operand, ()))
        found = Instruction(
            *(name, kind, stack, primitive, operands, types[name]),
            opcodes=opcodes,
            inputs=inputs,
            caller=callers.get(name, ""),
            batched_sizes=max(batched_sizes(*part) for part in parts),
        )
        target = _find(rf'custom_call_target="({PREFIX}\w+)"', rest)
        if not (target and primitive.startswith(PREFIX)):
            return found
        # The lowering names each call after its operation, since several may share a target.
        attributes = _find(r"backend_config=.*?({\w+ = [^{}]*})", rest) or "{}"
        return found._replace(
            kind=primitive.removeprefix(PREFIX), target=target, attributes=attributes
        )

    return {line[0]: instruction(*line) for line in lines}


def sizes_of(*arrays: Array) -> tuple[int, ...]:
    return tuple(sorted(math.prod(array.shape) for array in arrays))


def _find(pattern: str, text: str) -> str:
    match = re.search(pattern, text)
    return match[1] if match else ""


def _names(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"%([^\s,}]+)", text))


def _op_name(text: str) -> str:
    """It is a C string, with UTF-8 in octal escapes.

    XLA joins several as "a;b", which gives the first, or as "shared/(a:b)", which gives "shared/".
    """
    escaped = re.sub(r"(^|/)\(.*:.*\)$", r"\1", _find(r'op_name="((?:[^";\\]|\\.)*)', text))
    return escaped.encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")


def _arrays(text: str) -> tuple[Array, ...]:
    return tuple(
        Array(
            tuple(int(size) for size in sizes.split(",") if size),
            re.sub(r"^[a-z]+", lambda kind: _DTYPES.get(kind[0], kind[0]), dtype),
        )
        for dtype, sizes in _ARRAY.findall(text)
    )
