"""Gives the interpreters that `run_python` starts the suite's garbage collector, before JAX loads."""

import support  # noqa: F401
