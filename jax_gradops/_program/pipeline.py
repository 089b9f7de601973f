"""The passes, in their order."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from jax_gradops._dropin.translation import has_operations
from jax_gradops._program.attention.choice import take_attention
from jax_gradops._program.ir.batches import depths_in, place_batch
from jax_gradops._program.ir.graph import Graph
from jax_gradops._program.ir.jaxprs import to_graph, to_jaxpr
from jax_gradops._program.ir.patterns import Rule, rewrite
from jax_gradops._program.ir.text import to_text
from jax_gradops._program.layout.choice import move_channels_last
from jax_gradops._program.rewrites import (
    agreement,
    averages,
    biases,
    concatenations,
    flips,
    float16,
    half_sums,
    inline,
    masks,
    nested,
    padding,
    patches,
    products,
    random_bits,
    repeats,
    resizes,
    sharing,
    short_sums,
    streamed,
    takeovers,
    transposes,
    variances,
    wide_layers,
)
from jax_gradops._program.schedule.buffers import pair_donors
from jax_gradops._program.schedule.scheduler import schedule
from jax_gradops._program.twins import mark_twins

# It edits a program's graph, and the bodies in that.
Pass = Callable[[Graph], None]


def rules(*own: Rule) -> Pass:
    def run(program: Graph) -> None:
        for graph in program.with_bodies():
            rewrite(graph, own)

    return run


# These only find out what XLA would make of the program.
READING: dict[str, Pass] = {
    "inline": inline.open_calls,
    "share": rules(sharing.drop_square_of_zero, sharing.share_duplicate),
    "masks": rules(*masks.RULES),
    "twins": mark_twins,
}
IMPROVING: dict[str, Pass] = {
    # Layers are still `lax`'s here, and what is done to them counts in the choice of their route.
    "lax": rules(wide_layers.widen_layer, float16.divide_by_wide_count, padding.into_lax_layer),
    "streamed": streamed.leave_streamed,
    "patches": rules(patches.take_over),
    "minor_layers": float16.leave_minor_layers,
    "takeovers": takeovers.write_out_takeovers,
    "fold": rules(
        padding.into_layer,
        padding.into_input_grad,
        averages.divide_in_pool,
        averages.divide_in_gradient,
        float16.divide_wide_window_sum,
        float16.widen_window_sum,
    ),
    "streamed_pads": streamed.leave_streamed_pads,
    "random_bits": random_bits.take_random_bits,
    "resizes": resizes.take_resizes,
    "attention": take_attention,
    "products": products.take_products,
    "layouts": rules(
        patches.copy_patches, flips.read_mirrored, flips.write_mirrored, *transposes.RULES
    ),
    "nested": rules(nested.join_sums, nested.join_broadcasts),
    "channels": move_channels_last,
    "biases": rules(biases.fold_bias),
    "variances": rules(variances.take_factor_out),
    "concatenations": rules(concatenations.reuse_sums),
    "repeats": rules(repeats.add_parts),
    "methods": agreement.agree_on_methods,
    "schedule": schedule,
    # For what stays with XLA.
    "barriers": rules(agreement.hide_reshape),
    "sums": rules(*half_sums.RULES),
    "short_sums": rules(short_sums.add_slices),
}


def optimise(
    jaxpr: Any, devices: int, shardings: Sequence[Any] = (), donated: Sequence[bool] = ()
) -> Any:
    """For a whole CPU program, whose inputs have these shardings and may be donated.

    If there is nothing to gain, the result is `jaxpr` itself.
    """
    if not has_operations(jaxpr):
        return jaxpr
    program = to_graph(jaxpr)
    program.is_on_one_device = devices == 1
    pair_donors(program, donated)
    if devices > 1:
        place_batch(program, shardings)
    edits = []
    for passes in (READING, IMPROVING):
        for name, run in passes.items():
            run(program)
            if program.shards:
                program.analysis(depths_in)
            after_pass(name, program)
        edits.append(sum(graph.edits for graph in program.with_bodies()))
    return jaxpr if edits[0] == edits[1] else to_jaxpr(program)


def after_pass(name: str, program: Graph) -> None:
    if {name, "all"} & {*os.environ.get("JAX_GRADOPS_DUMP", "").split(",")}:
        print(f"# after {name}\n{to_text(program)}\n", file=sys.stderr)
