"""A small compiler for whole programs, which `enable()` runs as a CPU program is lowered.

By then the program is differentiated and batched, so it needs no rules for either, and knows no
library. Start at `pipeline.py`.
"""

from jax_gradops._ops import conv, pool  # noqa: F401 (patterns name their primitives)
