"""Sums a concatenation by its parts, where some have been summed already.

Each layer of a DenseNet takes the statistics of all the channels before it.
"""

from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import Node, Value
from jax_gradops._program.ir.patterns import Op, rule
from jax_gradops._program.ir.views import is_square, is_widening


@rule(Op("reduce_sum", "x"))
def reuse_sums(build: Builder, total: Node, x: Value) -> Value | None:
    steps: list[Node] = []
    while is_square(x.producer) or is_widening(x.producer):
        steps.insert(0, x.producer)
        x = x.producer.operands[0]
    join, axes, known = x.producer, total.params["axes"], build.graph.memo("sums")
    how = tuple(map(is_square, steps)), axes
    parts = join.operands if join.kind == "concatenate" else []
    if total.twins or not any((v, how) in known for v in parts) or join.params["dimension"] in axes:
        known[x, how] = total.result
        return None

    def sum_of(part: Value) -> Value:
        for step in steps:
            part = build.again(step, *[part] * len(step.operands), shape=part.shape)
        return build.sum(part, axes)

    sums = [known.get((part, how)) or sum_of(part) for part in parts]
    axis = join.params["dimension"] - sum(own < join.params["dimension"] for own in axes)
    known[x, how] = build.add(join.primitive, total.result.shape, *sums, dimension=axis)
    return known[x, how]
