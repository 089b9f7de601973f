"""What is kept of a lowered program, and how two such records differ."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

SAME, REORDERED, REWIRED = "same", "same operations in another order", "other operands"
DIFFERENT, FAILED = "different", "failed"


class Record(NamedTuple):
    title: str
    text: str  # StableHLO without locations, or a traceback.
    # A digest of the operations and of what feeds them, in any order. Empty after a failure.
    dataflow: str = ""
    counts: Mapping[str, int] = {}  # Custom calls by target, and the others by kind.
    temporary_bytes: int | None = None  # None unless it was compiled.

    def save(self, path: Path) -> None:
        # In two steps, so that an interrupted run leaves no half of a record.
        path.with_suffix(".part").write_text(json.dumps(self))
        path.with_suffix(".part").rename(path)

    @staticmethod
    def load(path: Path) -> "Record":
        return Record(*json.loads(path.read_text()))

    @property
    def unnumbered(self) -> str:
        """The text without the names of values, which one more operation would all shift."""
        return re.sub(r"%\w+", "%", re.sub(r"(@\w+?)_\d+\b", r"\1", self.text))


def record(title: str, lowered: jax.stages.Lowered) -> Record:
    module: Any = lowered.compiler_ir()
    functions = {op.attributes["sym_name"].value: op for op in module.body.operations}
    counts: Counter[str] = Counter()
    values: dict[Any, str] = {}

    def of_block(block: Any, depth: int) -> str:
        values.update({own: f"{depth}.{own.arg_number} {own.type}" for own in block.arguments})
        return _digest(sorted(of_operation(op.operation, depth) for op in block.operations))

    def of_operation(op: Any, depth: int) -> str:
        attributes = {name: str(op.attributes[name]) for name in op.attributes}
        kind = attributes.get("call_target_name", op.name.split(".")[1]).strip('"')
        counts[kind] += 1
        regions = op.regions
        if op.name == "func.call":  # A function's name says in which order it was made.
            regions = functions[attributes.pop("callee").lstrip("@").strip('"')].regions
        blocks = [of_block(block, depth + 1) for region in regions for block in region.blocks]
        operands, types = [values[own] for own in op.operands], [own.type for own in op.results]
        digest = _digest([op.name, attributes, operands, blocks, *map(str, types)])
        values.update({own: f"{digest}#{own.result_number}" for own in op.results})
        return digest

    dataflow = of_operation(functions["main"].operation, 0)
    text = re.sub(r'"0x[0-9A-F]{999,}"', lambda hex: _digest(hex[0]), lowered.as_text())
    return Record(title, text, dataflow, counts)


def verdict(before: Record, after: Record) -> str:
    if not (before.dataflow and after.dataflow):
        return FAILED
    if before.dataflow == after.dataflow:
        return SAME if before.unnumbered == after.unnumbered else REORDERED
    lines = [sorted(own.unnumbered.splitlines()) for own in (before, after)]
    return REWIRED if lines[0] == lines[1] else DIFFERENT


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
