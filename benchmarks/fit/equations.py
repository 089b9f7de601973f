"""Draws convolutions and pools, with their gradients, as `enable()` meets them."""

import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import jax
from jax import lax

from benchmarks.layers import Layer
from benchmarks.programs import kinds
from benchmarks.programs.draw import KINDS, MOST_WORK, draw_programs
from benchmarks.programs.kinds import Program
from benchmarks.programs.surroundings import SURROUNDINGS
from benchmarks.random_layers import random_layers
from jax_gradops._dropin import registry
from jax_gradops._dropin.equation import Equation
from jax_gradops._dropin.jaxprs import equations_in
from jax_gradops._dropin.translation import translate
from jax_gradops._ops.pool.translate import REDUCTIONS

_LONE_KINDS = [kind for kind in KINDS if all(kind != own.kind for own in SURROUNDINGS.values())]
# The share of programs whose equations are put in a loop, where XLA compiles them differently.
_IN_LOOPS = 0.15


def draw_equations(seed: int, count: int) -> dict[str, Equation]:
    """By name, from `count` programs and half as many layers. A larger count only adds to them."""
    rng = random.Random(seed)
    programs, layers = draw_programs(seed, _LONE_KINDS), random_layers(count, seed)
    found = {}
    for place in range(count):
        for program in [next(programs), *([_shrunk(layers[place // 2], rng)] * (place % 2))]:
            in_loop = rng.random() < _IN_LOOPS
            for index, equation in enumerate(equations_of(program)):
                own = replace(equation, in_control_flow=equation.in_control_flow or in_loop)
                where = ", in a loop" * own.in_control_flow
                found[f"{program.name}, {program.dtype}{where}, step {index}"] = own
    return found


def equations_of(program: Program) -> Iterator[Equation]:
    """Those whose route the estimates decide."""
    with jax.enable_x64(program.dtype == "float64"):
        types = [jax.ShapeDtypeStruct(shape, program.dtype) for shape in program.shapes]
        jaxpr = jax.make_jaxpr(partial(program.function, lax))(*types)
    for step, in_loop in equations_in(jaxpr):
        takeover = registry.ENTRIES.get(step.primitive)
        if not isinstance(takeover, registry.Takeover):
            continue
        # A pool's route is chosen for it and its gradient together.
        differentiated = step.primitive in REDUCTIONS and program.name.endswith("gradient")
        equation = Equation.from_jaxpr(step, differentiated=differentiated, in_control_flow=in_loop)
        own = translate(takeover, equation)
        if not (isinstance(own, str) or own.required or own.slower):
            yield equation
        if differentiated:
            return


def _shrunk(layer: Layer, rng: random.Random) -> Program:
    """Large layers are never close calls."""
    first, batch = rng.random() < 0.3, rng.choice([1, layer.batch])
    padding, factor = "SAME" if layer.padding else "VALID", 2 ** rng.uniform(0, 8 / layer.rank)
    size = tuple(max(layer.window, round(side / factor)) for side in layer.size)
    window, strides = layer.per_axis(layer.window), layer.per_axis(layer.stride)
    if layer.op == "conv":
        x, steps = (batch, size, layer.in_channels), (layer.stride, layer.groups)
        program = kinds.conv("layer", first, x, window, layer.out_channels, padding, *steps)
    else:
        shape = kinds.laid_out(first, batch, size, layer.in_channels)
        window, strides = (kinds.laid_out(first, 1, own, 1) for own in (window, strides))
        kind = "max" if layer.op == "max_pool" else "average"
        program = kinds.reduction(kind, shape, window, strides, padding)
    return program.differentiated() if rng.random() < 0.5 and program.work < MOST_WORK else program
