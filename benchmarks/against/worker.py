"""Compiles and times programs under enable() with one build, as another process asks."""

import sys
import warnings
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_gradops as jg
from benchmarks import builds, corpus, timing


class Prepared(NamedTuple):
    title: str
    compile_seconds: float  # With tracing and lowering.
    temporary_bytes: int
    # Of the first call, each with the error that it may have as a share of its norm.
    results: list[tuple[np.ndarray, float]]


def serve(requests: Connection, name: str, batch: int | None, size: int | None) -> None:
    """Sends the fields of `Prepared`, and then a turn's seconds for each True that it is sent."""
    with corpus.subject(name, batch, size) as subject:
        arrays = jax.block_until_ready(jax.tree.map(jnp.array, list(subject.arrays)))
        compiled: Any
        compiled, compile_seconds = timing.timed(lambda: subject.lower().compile())

        def call() -> Any:
            results = jax.block_until_ready(compiled(*arrays))
            if subject.trains:
                arrays[0] = results[0]
            return results

        results = subject.comparable(call())
        is_short = timing.timed(call)[1] < timing.NO_WARM_UP_SECONDS
        temporaries = compiled.memory_analysis().temp_size_in_bytes
        requests.send((subject.title, compile_seconds, temporaries, results))
        while requests.recv():
            requests.send(timing.take_turn(call, warm_up=is_short))


if __name__ == "__main__":
    builds.check_imports()
    warnings.filterwarnings("error", "jax_gradops cannot rewrite")
    if sys.argv[2] == "keep" and not jg.keep_freed_memory():
        sys.exit("malloc cannot be made to keep freed memory here.")
    jg.enable()
    with Connection(int(sys.argv[1])) as connection:
        connection.send("ready")
        while request := connection.recv():
            serve(connection, *request)
