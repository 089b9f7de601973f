"""Sorts a compiled program's instructions into the parts that a person thinks of a step in.

Many libraries name nothing, so attention and the optimiser are found from the flow of data.
"""

import re
from collections.abc import Mapping

from jax_gradops._tools import scopes
from jax_gradops._tools.hlo import Instruction, sizes_of

CONVOLUTIONS, DENSE, ATTENTION, POOLS = "convolutions", "dense layers", "attention", "pools"
ELEMENTWISE, CHAINS = "norms and activations", "chained layers and norms"
RANDOM, OPTIMISER, COPIES, COMMUNICATION = "random numbers", "optimiser", "copies", "communication"
CONTROL_FLOW, OTHER = "control flow", "other"

_LAYERS = (CONVOLUTIONS, DENSE, CHAINS)
# Ours, by a word in the operation's name.
_BY_WORD = {
    "conv": CONVOLUTIONS,
    "bias": CONVOLUTIONS,
    "product_chain": ATTENTION,
    "chain": CHAINS,
    "loop": ELEMENTWISE,
    "pool": POOLS,
    "resize": POOLS,
    "pad": COPIES,
    "col": COPIES,
}
_BY_KIND = {
    "communication": COMMUNICATION,
    "convolutions": CONVOLUTIONS,
    "matrix products": DENSE,
    "control flow": CONTROL_FLOW,
}
# Those that say most come first.
_MOVES = (
    *("copy", "transpose", "concatenate", "dynamic-update-slice", "pad", "reverse", "convert"),
    *("dynamic-slice", "slice", "broadcast", "reshape", "bitcast"),
    *("tuple", "get-tuple-element", "constant", "parameter"),
)
_IRREGULAR = {"gather", "scatter", "sort", "fft", "custom-call", "cholesky", "triangular-solve"}


def categorise(program: Mapping[str, Instruction]) -> dict[str, str]:
    """By name. `program` is in the order of `parse_instructions`."""
    alone = {name: _by_itself(own) for name, own in program.items()}
    found = alone | dict.fromkeys(_attention(program, alone), ATTENTION)
    found |= dict.fromkeys(_updates(program, alone), OPTIMISER)
    # The loops that make random bits and the branches of an optimiser count as a whole.
    for name, own in reversed(list(program.items())):
        if found.get(own.caller) in (RANDOM, OPTIMISER):
            found[name] = found[own.caller]
    return found


def main_opcode(own: Instruction) -> str:
    """Of a copy, or of communication."""
    return next(name for name in (*own.opcodes.difference(_MOVES), *_MOVES) if name in own.opcodes)


def _by_itself(own: Instruction) -> str:
    if own.target:
        if _is_our_product(own):
            return DENSE
        if scopes.is_random(own.stack):
            return RANDOM
        if re.search(r"\blinks = dense<0>", own.attributes) and own.kind == "chain":  # Loops alone
            return ELEMENTWISE
        return next((found for word, found in _BY_WORD.items() if word in own.kind), OTHER)
    if scopes.is_random(own.stack) or "rng-bit-generator" in own.opcodes:
        return RANDOM
    if own.opcodes and own.opcodes.issubset(_MOVES):
        return COPIES
    # XLA may write a convolution as a product, or as many other operations.
    if own.primitive == "conv_general_dilated" and own.kind != "communication":
        return CONVOLUTIONS
    if own.kind in _BY_KIND:
        return _BY_KIND[own.kind]
    if own.primitive == "dot_general":
        return DENSE
    if own.primitive.startswith(("reduce_window", "select_and_")):
        return POOLS
    if {"xor", "shift-right-logical"} <= own.opcodes:  # A hash that has lost its name
        return RANDOM
    return OTHER if own.opcodes & _IRREGULAR else ELEMENTWISE


def _is_our_product(own: Instruction) -> bool:
    """As `_program/rewrites/products.py` writes it: one image of one row, and one tap."""
    shapes = (array.shape for array in (*own.operands[:2], *own.results[:1]))
    return own.kind.startswith("conv_") and all(len(s) == 4 and s[1] == 1 for s in shapes)


def _batched_sizes(own: Instruction) -> tuple[int, ...]:
    """A product and its two gradients have the same."""
    if _is_our_product(own) and own.results[0].shape[0] > 1:
        return sizes_of(*own.operands[:2], own.results[0])
    return own.batched_sizes


def _attention(program: Mapping[str, Instruction], alone: Mapping[str, str]) -> set[str]:
    """Batched products of two layers' results, their gradients, and what lies between those."""
    made, sizes = set(), set()
    for name, own in program.items():
        are_made = [operand in made for operand in own.inputs]
        if alone[name] in _LAYERS or any(are_made):
            made |= {name, own.caller}
        if not _batched_sizes(own) or "transpose(" in own.stack:
            continue
        # An ensemble's products are batched too, but one factor is weights.
        if sum(are_made) >= min(2, len(are_made)) or "attention" in own.stack.lower():
            sizes.add(_batched_sizes(own))
    products = {name for name, own in program.items() if _batched_sizes(own) in sizes}

    after, before = set(products), set(products)
    for name, own in program.items():
        if alone[name] not in _LAYERS and after.intersection(own.inputs):
            after.add(name)
    for name, own in reversed(list(program.items())):
        if name in products or (name in before and alone[name] not in _LAYERS):
            before.update(own.inputs)
    return products | {name for name in after & before if alone[name] == ELEMENTWISE}


def _updates(program: Mapping[str, Instruction], alone: Mapping[str, str]) -> set[str]:
    """What is computed from gradients outside any derivative, short of the next forward pass."""
    gradients: set[str] = set()
    activations: set[str] = set()
    found = set()
    for name, own in program.items():
        is_layer = own.stack and alone[name] in _LAYERS and not gradients.issuperset(own.inputs)
        # A loop or a branch is already among those that its body has.
        if "transpose(" in own.stack or name in gradients:
            gradients.add(name)
        elif "jvp(" in own.stack:
            continue
        elif is_layer or activations.intersection((name, *own.inputs)):
            activations.add(name)
        elif gradients.intersection(own.inputs):
            gradients.add(name)
            if own.stack and alone[name] not in (COPIES, COMMUNICATION):
                found.add(name)
        if own.caller and name in gradients:
            gradients.add(own.caller)
            activations.discard(own.caller)
        elif own.caller and name in activations and own.caller not in gradients:
            activations.add(own.caller)
    return found
