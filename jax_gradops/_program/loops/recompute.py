"""Makes an activation again for the weight gradient that reads it, rather than keep it until then.

The backward pass of a norm or an activation reads all that the forward pass did, so one more result
of that loop halves the memory that a layer holds.
"""

from bisect import bisect_left
from collections import defaultdict

from jax_gradops._program.graph import Editor, Graph, JaxprEqn, Var, variables
from jax_gradops._program.loops.storage import Storage
from jax_gradops._program.views import before_reshapes, is_reshape

# The loop comes at most this many stages after the reader could have run.
_MOST_DELAY = 8


def recompute_late_reads(graph: Graph, editor: Editor, storage: Storage) -> set[JaxprEqn]:
    """Adds results to `storage`, and their readers to `editor`. Returns the readers replaced."""
    last_needed, can_wait = _find_readers(graph, editor, storage)
    stages_reading = _find_stages_reading(storage)
    remade: dict[Var, Var] = {}
    for value, readers in can_wait.items():
        node, due = storage.nodes[value], min(map(storage.stages.__getitem__, readers))
        sources = [read.source for read in storage.recipes[node].reads if read.pattern is None]
        if not sources or last_needed[value] >= due:
            continue
        candidates = stages_reading[sources[0]]
        first = bisect_left(candidates, due)
        for stage in candidates[first : first + _MOST_DELAY]:
            if stage <= due + _MOST_DELAY and all(stage in stages_reading[s] for s in sources):
                remade[value] = storage.store_again(node, stage)
                break

    replaced = dict.fromkeys(reader for value in remade for reader in can_wait[value])
    for reader in replaced:
        editor.origin = reader
        operands = []
        for value in reader.invars:
            source = before_reshapes(editor, value)
            is_remade = isinstance(source, Var) and source in remade
            operands.append(
                editor.reshape(remade[source], value.aval.shape) if is_remade else value
            )
        editor.keep(reader.replace(invars=operands))
    return set(replaced)


def _find_readers(
    graph: Graph, editor: Editor, storage: Storage
) -> tuple[dict[Var, float], dict[Var, list[JaxprEqn]]]:
    """For stored values: the readers that no loop depends on, and the last stage of the others."""
    last_needed: dict[Var, float] = defaultdict(float)
    can_wait: dict[Var, list[JaxprEqn]] = defaultdict(list)
    awaited: set[Var] = set()
    for value in variables(before_reshapes(editor, value) for value in graph.outputs):
        last_needed[value] = float("inf")
    for equation in reversed(graph.equations):
        is_urgent = bool(equation.effects or storage.node_of(equation))
        if is_urgent := is_urgent or not awaited.isdisjoint(equation.outvars):
            awaited.update(variables(equation.invars))
        if is_reshape(equation) or storage.node_of(equation):
            continue
        for value in variables(before_reshapes(editor, value) for value in equation.invars):
            if is_urgent:
                last_needed[value] = max(last_needed[value], storage.stages[equation])
            elif value in storage.nodes and not storage.nodes[value].is_sum:
                can_wait[value].append(equation)
    for node in filter(storage.is_result, storage.nodes.values()):
        for read in storage.recipes[node].reads:
            last_needed[read.source] = max(last_needed[read.source], storage.stage_of(node))
    return last_needed, can_wait


def _find_stages_reading(storage: Storage) -> dict[Var, list[int]]:
    stages: dict[Var, set[int]] = defaultdict(set)
    for node in filter(storage.is_result, storage.nodes.values()):
        for read in storage.recipes[node].reads:
            if read.pattern is None:
                stages[read.source].add(storage.stage_of(node))
    return {value: sorted(own) for value, own in stages.items()}
