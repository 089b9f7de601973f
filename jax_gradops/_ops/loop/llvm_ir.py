"""Writes a loop's body as LLVM's IR. It needs neither JAX nor LLVM.

`xla_ffi/ops/loop/cpu/body.h` says what the function must do, and `trace.cc` lists the body's steps.
Each step is a name and its arguments, which are the places of earlier steps, except for these:

| Steps | Arguments |
|---|---|
| `number` | Its bits |
| `scalar`, `row`, `column`, `load_TYPE` | A place in that member of the `Block` |
| `store_TYPE`, and `lanes_` or `columns_` with `add` or `maximum` | Such a place, and a step |
| `point` | Unused |
| `shift_...` | A step, and a count of bits |

No optimiser runs and no flag permits fast maths, so every step keeps the interpreter's bits.
"""

from collections.abc import Iterable, Sequence

from jax_gradops._ops.loop.registers import SHIFTS, Pointer, Register, Registers, Target, listed

Trace = Sequence[tuple[str, Sequence[int]]]

FUNCTION = "body"
_STRIP = 16
# The words of a `Block`.
_ROWS, _LENGTH, _FIRST_POINT, _ROW_POINTS, _COLUMNS, _ROW_VALUES, _SCALARS, _ELEMENTS = range(8)
_PITCHES = _ELEMENTS + 64
# In bytes. The hardware's own prefetching does not look far enough ahead.
_LOOKAHEAD = 2048
_IN_MEMORY = {"float32": "float", "bfloat16": "i16", "float16": "i16", "bool": "i8"}
_RESULTS = ("store_", "lanes_", "columns_")
_NOT_OF_STEPS = ("number", "scalar", "row", "column", "load_", "point", *_RESULTS)
# The bits that a sum and a maximum start from.
_IDENTITIES = {"add": 0, "maximum": 0xFF800000}


class _Function(Registers):
    """A loop over the rows, round one over their strips. A strip has a register for each part."""

    def __init__(self, trace: Trace, target: Target) -> None:
        super().__init__(target)
        self.trace, self.parts = trace, range(0, _STRIP, target.lanes)
        self.values: dict[int, list[Register]] = {}  # of each step, for each part
        self.numbers = [bits for _, _, bits in self._steps("number")]
        self.row_sums = {
            f"%sum{i}.{part}": _suffix(name)
            for i, name, _ in self._steps("lanes_")
            for part in self.parts
        }
        self._enter()
        self._start_row()
        self._compute_strip()
        self._finish_strips()
        self._finish_row()

    def _steps(self, *starts: str) -> list[tuple[int, str, int]]:
        """The place, the name and the first argument of those whose names start so."""
        return [(i, n, a[0]) for i, (n, a) in enumerate(self.trace) if n.startswith(starts)]

    def _word(self, word: int) -> str:
        return self.load_scalar(Pointer("%block", "i64"), word)

    def _pointer(self, word: int, element: str) -> Pointer:
        return Pointer(self.emit(f"inttoptr i64 {self._word(word)} to {element}*"), element)

    def _broadcast(self, place: int, pointer: Pointer, offset: int | str) -> None:
        own = self.splat(self.load_scalar(pointer, offset), "float")
        self.values[place] = [own] * len(self.parts)

    def _enter(self) -> None:
        self.lines.append("entry:")
        self.rows, length = map(self._word, (_ROWS, _LENGTH))
        self.columns, self.row_values, scalars = (
            self._pointer(word, "float") for word in (_COLUMNS, _ROW_VALUES, _SCALARS)
        )
        self.arrays = {
            place: self._pointer(_ELEMENTS + word, _IN_MEMORY[_suffix(name)])
            for place, name, word in self._steps("load_", "store_")
        }
        for place, _, offset in self._steps("scalar"):
            self._broadcast(place, scalars, offset)
        # From a table that LLVM cannot take for constant, so that it folds none of them away.
        table = self.emit(f"bitcast [{len(self.numbers)} x i32]* @numbers to float*")
        for offset, (place, _, bits) in enumerate(self._steps("number")):
            if bits == 0xFFFFFFFF:  # It inverts a mask.
                self.values[place] = [self.integer(1, "i1")] * len(self.parts)
            else:
                self._broadcast(place, Pointer(table, "float"), offset)
        self.last = self.emit(f"sub i64 {length}, {_STRIP}")
        # How many of the last strip's elements it shares with the one before.
        self.overlap = self.emit(f"and i64 {self.emit(f'sub i64 0, {length}')}, {_STRIP - 1}")
        self.lines.append("br label %row")

    def _start_row(self) -> None:
        self.lines += ["row:", "%r = phi i64 [0, %entry], [%next_row, %row_end]"]
        for place, _, word in self._steps("load_", "store_"):
            start = self.emit(f"mul i64 %r, {self._word(_PITCHES + word)}")
            self.arrays[place] = self.moved(self.arrays[place], start)
        above = self.emit(f"mul i64 %r, {self._word(_ROW_POINTS)}")
        self.first_point = self.emit(f"add i64 {above}, {self._word(_FIRST_POINT)}")
        self.row_values = self.moved(self.row_values, "%r")
        for place, _, offset in self._steps("row"):
            self._broadcast(place, self.row_values, offset)
        # What is the same along a row is computed once.
        for place, (name, arguments) in enumerate(self.trace):
            reads = arguments[:1] if name in SHIFTS else arguments
            if not name.startswith(_NOT_OF_STEPS) and all(own in self.values for own in reads):
                self.values[place] = [self._step(place, 0)] * len(self.parts)

    def _identity(self, how: str) -> Register:
        return self.viewed(self.integer(_IDENTITIES[how]), "float")

    def _compute_strip(self) -> None:
        starts = {name: self._identity(how).name for name, how in self.row_sums.items()}
        self.lines.append("br label %strip")
        # It is entered at the start of a row, after a whole strip, and for the ragged one.
        self.lines += [
            "strip:",
            f"%c = phi i64 [0, %row], [%next, %whole], [{self.last}, %leftover]",
            "%is_ragged = phi i1 [false, %row], [false, %whole], [true, %leftover]",
        ]
        for name, start in starts.items():
            later = f"[{name}.whole, %whole], [{name}.whole, %leftover]"
            self.lines.append(f"{name} = phi {self.type('float')} [{start}, %row], {later}")
        self.columns = self.moved(self.columns, "%c")
        self.arrays = {place: self.moved(own, "%c") for place, own in self.arrays.items()}
        for array in self.arrays.values():
            self.prefetch(array, _LOOKAHEAD)
        # The parts take turns, since each step must wait for the one before.
        for place, (name, _) in enumerate(self.trace):
            if place not in self.values and not name.startswith(_RESULTS):
                self.values[place] = [self._step(place, i) for i in range(len(self.parts))]
        self.lines.append("br i1 %is_ragged, label %ragged, label %whole, !prof !0")

    def _step(self, place: int, index: int) -> Register:
        (name, arguments), part = self.trace[place], self.parts[index]
        if name == "column":
            return self.load(self.columns, arguments[0] + part)
        if name == "point":
            first = self.emit(f"trunc i64 {self.emit(f'add i64 {self.first_point}, %c')} to i32")
            return self.compute("add_integers", self.splat(first, "i32"), self._lane_numbers(part))
        if name.startswith("load_"):
            return self.widened(self.load(self.arrays[place], part), _suffix(name))
        if name in SHIFTS:
            return self.compute(name, self.values[arguments[0]][index], self.integer(arguments[1]))
        return self.compute(name, *(self.values[own][index] for own in arguments))

    def _finish_strips(self) -> None:
        self._write_results("whole", [None] * len(self.parts))
        self.lines += [
            f"%next = add i64 %c, {_STRIP}",
            f"%is_past = icmp sgt i64 %next, {self.last}",
            "br i1 %is_past, label %leftover, label %strip, !prof !0",
            "leftover:",
            f"%is_done = icmp eq i64 {self.overlap}, 0",
            "br i1 %is_done, label %row_end, label %strip",
        ]
        self._write_results("ragged", map(self._lanes_beyond_overlap, self.parts))
        self.lines.append("br label %row_end")

    def _write_results(self, label: str, masks: Iterable[Register | None]) -> None:
        self.lines.append(f"{label}:")
        for index, (part, mask) in enumerate(zip(self.parts, masks, strict=True)):
            for place, name, offset in self._steps(*_RESULTS):
                value = self.values[self.trace[place][1][1]][index]
                if name.startswith("store_"):
                    value, array = self.narrowed(value, _suffix(name)), self.arrays[place]
                    kept = self.select(mask, value, self.load(array, part)) if mask else value
                    self.store(kept, array, part)
                    continue
                how = _suffix(name)
                term = self.select(mask, value, self._identity(how)) if mask else value
                if name.startswith("columns_"):
                    total = self.compute(how, self.load(self.columns, offset + part), term)
                    self.store(self.viewed(total, "float"), self.columns, offset + part)
                else:
                    own = f"%sum{place}.{part}"
                    typed = self.typed(self.compute(how, term, Register(own, "float")), "float")
                    self.lines.append(f"{own}.{label} = bitcast {typed} to {self.type('float')}")

    def _lane_numbers(self, part: int) -> Register:
        return Register(listed(range(part, part + self.lanes)), "i32")

    def _lanes_beyond_overlap(self, part: int) -> Register:
        overlap = self.splat(self.emit(f"trunc i64 {self.overlap} to i32"), "i32")
        return self.apply("icmp sge", "i32", self._lane_numbers(part), overlap, gives="i1")

    def _finish_row(self) -> None:
        self.lines.append("row_end:")
        for name in self.row_sums:
            either = f"[{name}.whole, %leftover], [{name}.ragged, %ragged]"
            self.lines.append(f"{name}.end = phi {self.type('float')} {either}")
        for place, name, offset in self._steps("lanes_"):
            parts = [Register(f"%sum{place}.{part}.end", "float") for part in self.parts]
            total = self.reduce_lanes(_suffix(name), parts)
            address = self.moved(self.row_values, offset).name
            self.lines.append(f"store float {total}, float* {address}")
        self.lines += [
            "%next_row = add i64 %r, 1",
            f"%has_more = icmp slt i64 %next_row, {self.rows}",
            "br i1 %has_more, label %row, label %exit",
            "exit:",
            "ret void",
        ]


def _suffix(name: str) -> str:
    return name.partition("_")[2]


def module_for(trace: Trace, target: Target) -> str:
    """It defines `FUNCTION`."""
    function = _Function(trace, target)
    numbers = ", ".join(f"i32 {bits}" for bits in function.numbers)
    return "\n".join(
        [
            f"@numbers = internal global [{len(function.numbers)} x i32] [{numbers}]",
            *sorted(function.declarations),
            f"define void @{FUNCTION}(i64* %block) #0 {{",
            *function.lines,
            "}",
            f'attributes #0 = {{ nounwind "target-features"="{target.features}"',
            '  "tune-cpu"="generic" "min-legal-vector-width"="512" }',
            '!0 = !{!"branch_weights", i32 1, i32 64}',
        ]
    )
