"""Reads a layer's name from JAX's name stack, as in "jit(step)/transpose(jvp(Net))/Conv_0"."""

import re
from collections.abc import Iterator

# A transformation encloses the first scope that was opened under it.
_TRANSFORMATION = re.compile(r"(?:jvp|transpose|vmap|pmap|batch)\((.*)\)")
# The scopes that JAX opens itself. `einsum` names one after its formula.
_NOISE = re.compile(
    r"|p?jit\(.*\)|checkpoint|remat2?|rematted_computation|closed_call|shard_map|scan"
    r"|custom_(jvp|vjp)_call|branch_\d+_fun|.*->.*"
)
_CONTROL_FLOW = re.compile(r"(?<![^/(])(while(\)*)/(body_pred|body|cond)|cond(\)*)(?=/branch_))\b")
# jax.random's functions. The other distributions call these.
_RANDOM = re.compile(
    r"jit\((_?threefry\w*|_(uniform|bernoulli|(truncated_)?normal|randint|gumbel|gamma|poisson"
    r"|binomial|shuffle))\)"
)


def layer_of(stack: str) -> str:
    """The scopes that the program or its library opened, such as "Net/Conv_0"."""
    names: list[str] = []
    restarts = []
    for part in _split(_CONTROL_FLOW.sub(r"\2\4", stack)):
        if part.startswith("jvp("):
            restarts.append(len(names))
        while match := _TRANSFORMATION.fullmatch(part):
            part = match[1]
        if not _NOISE.fullmatch(part):
            names.append(part)
    # The backward pass of a `checkpoint` repeats the scopes around it, from the `jvp` on.
    for end in reversed(restarts):
        for start in range(end):
            if names[start:end] == names[end : 2 * end - start]:
                del names[start:end]
                break
    return "/".join(names)


def direction_of(stack: str) -> str:
    """One of "forward", "backward" and "recomputed"."""
    if "rematted_computation" in stack:
        return "recomputed"
    return "backward" if "transpose(" in stack else "forward"


def before_random(stack: str) -> str:
    """Without the scopes inside the first of `jax.random`'s functions."""
    parts = list(_split(stack))
    first = next((i for i, part in enumerate(parts) if _RANDOM.search(part)), len(parts))
    return "/".join(parts[: first + 1])


def is_random(stack: str) -> bool:
    return bool(_RANDOM.search(stack))


def _split(stack: str) -> Iterator[str]:
    """At the slashes that no parentheses enclose."""
    depth = start = 0
    for place, letter in enumerate(stack):
        depth += (letter == "(") - (letter == ")")
        if letter == "/" and depth <= 0:
            yield stack[start:place]
            start = place + 1
    yield stack[start:]
