"""Whether `enable()` is on, and its options, which hold for the operators too."""

from typing import NamedTuple

import jax


# A tuple, since every call of a jitted function hashes it.
class Switches(NamedTuple):
    """Each field is a flag that is on by default."""

    winograd: bool = True
    fuse: bool = True


# Both are part of jit's cache keys. Read them while lowering: a primitive's options and our own
# caches must not hold their values, since they outlive a change.
taking_over = jax.make_user_context(default_value=False)
switches = jax.make_user_context(default_value=Switches())
