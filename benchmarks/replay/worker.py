"""Lowers programs under enable() with one build, and saves a record of each."""

import sys
import traceback
import warnings
from pathlib import Path
from typing import Any

import jax_gradops as jg
from benchmarks import builds, corpus
from benchmarks.replay.record import Record, record


def lower(name: str, compiles: bool) -> Record:
    with corpus.subject(name) as subject, jg.enabled():
        try:
            lowered = subject.lower()
            memory: Any = lowered.compile().memory_analysis() if compiles else None
        except Exception:  # One broken program should not hide the others.
            return Record(subject.title, traceback.format_exc())
    size = memory.temp_size_in_bytes if compiles else None
    return record(subject.title, lowered)._replace(temporary_bytes=size)


if __name__ == "__main__":
    builds.check_imports()
    warnings.filterwarnings("error", "jax_gradops cannot rewrite")
    folder, work, *names = sys.argv[1:]
    for name in names:
        lower(name, work == "compile").save(Path(folder, f"{name}.json"))
