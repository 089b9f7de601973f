"""Writes the steps of a loop's body as LLVM's instructions on one register, for each target."""

from collections.abc import Iterable
from typing import NamedTuple


class Target(NamedTuple):
    features: str
    lanes: int
    # Formats the name of x86's maximum or minimum. That flushes subnormals, as a select does not.
    bound: str | None
    has_fma: bool = True
    has_float16: bool = True


_AVX2 = "+avx2,+fma,+f16c"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"
TARGETS = {
    "baseline": Target("+sse2", 4, "llvm.x86.sse.{}.ps", has_fma=False, has_float16=False),
    "avx2": Target(_AVX2, 8, "llvm.x86.avx.{}.ps.256"),
    "avx512": Target(_AVX512, 16, "llvm.x86.avx512.{}.ps.512"),
    "neon": Target("+neon", 4, None),
    "generic": Target("", 4, None),
}

_OF_FLOATS = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
_COMPARISONS = {"equal": "oeq", "less": "olt", "less_or_equal": "ole"}
_OF_INTEGERS = {"add_integers": "add", "subtract_integers": "sub"}
SHIFTS = {"shift_left": "shl", "shift_right": "lshr", "shift_right_signed": "ashr"}


class Register(NamedTuple):
    """A register. Any step may take any type: a mask is `i1` until its bits are needed."""

    name: str
    element: str


class Pointer(NamedTuple):
    """It is written with its type, which all releases of LLVM still read."""

    name: str
    element: str


def listed(numbers: Iterable[int], element: str = "i32") -> str:
    return f"<{', '.join(f'{element} {number}' for number in numbers)}>"


class Registers:
    """Writes instructions on one register's worth of lanes."""

    def __init__(self, target: Target) -> None:
        self.target, self.lanes = target, target.lanes
        self.lines: list[str] = []
        self.declarations: set[str] = set()

    def emit(self, instruction: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def type(self, element: str) -> str:
        return f"<{self.lanes} x {element}>"

    def typed(self, register: Register, element: str) -> str:
        """The type and the name, as an operand is written."""
        return f"{self.type(element)} {self.viewed(register, element).name}"

    def viewed(self, register: Register, element: str) -> Register:
        """The same 32 bits as another type."""
        if register.element == element:
            return register
        if element == "i1":
            return self.apply("icmp slt", "i32", register, self.integer(0), gives="i1")
        if register.element == "i1":
            return self.viewed(self.cast("sext", register, "i32"), element)
        return self.cast("bitcast", register, element)

    def cast(self, opcode: str, register: Register, element: str) -> Register:
        source = self.typed(register, register.element)
        return Register(self.emit(f"{opcode} {source} to {self.type(element)}"), element)

    def apply(
        self, opcode: str, element: str, a: Register, b: Register, gives: str = ""
    ) -> Register:
        operands = f"{self.typed(a, element)}, {self.viewed(b, element).name}"
        return Register(self.emit(f"{opcode} {operands}"), gives or element)

    def call(self, function: str, *registers: Register, last: str = "") -> Register:
        floats, operands = self.type("float"), [self.typed(own, "float") for own in registers]
        types = [floats] * len(registers) + last.split()[:1]
        self.declarations.add(f"declare {floats} @{function}({', '.join(types)})")
        arguments = ", ".join(filter(None, [*operands, last]))
        return Register(self.emit(f"call {floats} @{function}({arguments})"), "float")

    def integer(self, number: int, element: str = "i32") -> Register:
        return Register(listed([number] * self.lanes, element), element)

    def splat(self, scalar: str, element: str) -> Register:
        own = self.type(element)
        first = self.emit(f"insertelement {own} undef, {element} {scalar}, i32 0")
        spread = f"shufflevector {own} {first}, {own} undef, {self.type('i32')} zeroinitializer"
        return Register(self.emit(spread), element)

    def select(self, mask: Register, yes: Register, no: Register) -> Register:
        element = yes.element if yes.element == no.element else "float"
        operands = self.typed(mask, "i1"), self.typed(yes, element), self.typed(no, element)
        return Register(self.emit(f"select {', '.join(operands)}"), element)

    def moved(self, pointer: Pointer, offset: int | str) -> Pointer:
        name, element = pointer
        address = self.emit(f"getelementptr {element}, {element}* {name}, i64 {offset}")
        return Pointer(address, element)

    def _address(self, pointer: Pointer, offset: int, pointee: str) -> str:
        name, element = self.moved(pointer, offset)
        return f"{pointee}* {self.emit(f'bitcast {element}* {name} to {pointee}*')}"

    def load_scalar(self, pointer: Pointer, offset: int | str) -> str:
        name, element = self.moved(pointer, offset)
        return self.emit(f"load {element}, {element}* {name}")

    def load(self, pointer: Pointer, offset: int) -> Register:
        own = self.type(pointer.element)
        address = self._address(pointer, offset, own)
        return Register(self.emit(f"load {own}, {address}, align 1"), pointer.element)

    def store(self, value: Register, pointer: Pointer, offset: int) -> None:
        address = self._address(pointer, offset, self.type(value.element))
        self.lines.append(f"store {self.typed(value, value.element)}, {address}, align 1")

    def prefetch(self, pointer: Pointer, bytes_ahead: int) -> None:
        name = self._address(pointer, 0, "i8").split()[1]
        ahead = self.moved(Pointer(name, "i8"), bytes_ahead).name
        self.declarations.add("declare void @llvm.prefetch.p0i8(i8*, i32, i32, i32)")
        self.lines.append(f"call void @llvm.prefetch.p0i8(i8* {ahead}, i32 0, i32 3, i32 1)")

    def reduce_lanes(self, step: str, parts: list[Register]) -> str:
        """Joins the upper half to the lower by that step, until one is left."""
        while half := len(parts) // 2:
            parts = [self.compute(step, parts[i], parts[half + i]) for i in range(half)]
        total, half = parts[0], self.lanes
        while half := half // 2:
            others = f"{self.type('i32')} {listed(lane ^ half for lane in range(self.lanes))}"
            both = f"{self.typed(total, 'float')}, {self.type('float')} undef"
            upper = Register(self.emit(f"shufflevector {both}, {others}"), "float")
            total = self.compute(step, total, upper)
        return self.emit(f"extractelement {self.typed(total, 'float')}, i32 0")

    def compute(self, name: str, a: Register, *others: Register) -> Register:
        if name in _OF_FLOATS:
            return self.apply(_OF_FLOATS[name], "float", a, others[0])
        if name in _COMPARISONS:
            return self.apply(f"fcmp {_COMPARISONS[name]}", "float", a, others[0], gives="i1")
        if name in _OF_INTEGERS or name in SHIFTS:
            return self.apply((_OF_INTEGERS | SHIFTS)[name], "i32", a, others[0])
        b, c = (*others, a, a)[:2]
        match name:
            case "and" | "or" | "xor":
                return self.apply(name, "i1" if a.element == b.element == "i1" else "i32", a, b)
            case "select":
                return self.select(a, b, c)
            case "at_least" | "at_most" if self.target.bound:
                function = self.target.bound.format("max" if name == "at_least" else "min")
                # AVX-512's also takes a rounding mode, of which 4 is the current one.
                return self.call(function, b, a, last="i32 4" * (self.lanes == 16))
            case "at_least":
                return self.select(self.compute("less", a, b), b, a)
            case "at_most":
                return self.select(self.compute("less", b, a), b, a)
            case "maximum":  # As in `functions.h`
                p, q = self.compute("at_least", a, b), self.compute("at_least", b, a)
                size = self.compute("and", self.compute("or", p, q), self.integer(0x7FFFFFFF))
                return self.compute("or", size, self.compute("and", p, q))
            case "multiply_add" if self.target.has_fma:
                return self.call(f"llvm.fma.v{self.lanes}f32", a, b, c)
            case "multiply_add":
                return self.compute("add", self.compute("multiply", a, b), c)
            case "square_root":
                return self.call(f"llvm.sqrt.v{self.lanes}f32", a)
            case "from_integer":
                return self.cast("sitofp", self.viewed(a, "i32"), "float")
            case "round_to_float16":
                return self.widened(self.narrowed(a, "float16"), "float16")
        raise ValueError(f"a loop's body has the unknown step {name}")

    def widened(self, stored: Register, dtype: str) -> Register:
        if dtype == "bool":
            zero = Register("zeroinitializer", "i8")
            return self.apply("icmp ne", "i8", stored, zero, gives="i1")
        if dtype == "bfloat16":
            return self.compute("shift_left", self.cast("zext", stored, "i32"), self.integer(16))
        if dtype == "float16" and self.target.has_float16:
            return self.cast("fpext", self.cast("bitcast", stored, "half"), "float")
        if dtype == "float16":
            return _widen_float16(self, self.cast("zext", stored, "i32"))
        return stored

    def narrowed(self, value: Register, dtype: str) -> Register:
        """A bfloat16 is rounded already."""
        if dtype == "bool":
            return self.cast("zext", self.viewed(value, "i1"), "i8")
        if dtype == "bfloat16":
            return self.cast("trunc", self.compute("shift_right", value, self.integer(16)), "i16")
        value = self.viewed(value, "float")
        if dtype == "float16" and self.target.has_float16:
            return self.cast("bitcast", self.cast("fptrunc", value, "half"), "i16")
        if dtype == "float16":
            return self.cast("trunc", _narrow_float16(self, value), "i16")
        return value


def _widen_float16(code: Registers, half: Register) -> Register:
    """This and the next are those of `xla_ffi/cpu/simd/convert.h`, for a CPU that has neither."""
    do, number = code.compute, code.integer
    size = do("and", half, number(0x7FFF))
    subnormal = do("multiply", do("from_integer", size), number(0x33800000))
    normal = do("add_integers", do("shift_left", size, number(13)), number((127 - 15) << 23))
    is_finite, is_subnormal = (do("subtract_integers", size, number(n)) for n in (0x7C00, 0x400))
    large = do("select", is_finite, normal, do("or", normal, number(0x7F800000)))
    sign = do("shift_left", do("xor", half, size), number(16))
    return do("or", do("select", is_subnormal, subnormal, large), sign)


def _narrow_float16(code: Registers, value: Register) -> Register:
    do, number = code.compute, code.integer
    size, one_half = do("and", value, number(0x7FFFFFFF)), number(0x3F000000)
    subnormal = do("subtract_integers", do("add", size, one_half), one_half)
    odd = do("and", do("shift_right", size, number(13)), number(1))
    biased = do("add_integers", do("add_integers", size, number(0xFFF - ((127 - 15) << 23))), odd)
    special = do("select", do("equal", value, value), number(0x7C00), number(0x7E00))
    is_subnormal, is_finite = (do("less", size, number(n)) for n in (0x38800000, 0x47800000))
    large = do("select", is_finite, do("shift_right", biased, number(13)), special)
    sign = do("shift_right", do("xor", value, size), number(16))
    return do("or", do("select", is_subnormal, subnormal, large), sign)
