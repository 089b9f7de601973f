"""Sets up the garbage collector in the interpreters that `run_python` starts, before JAX loads."""

import support  # noqa: F401
