"""The options of `enable()` and `enabled()`, which hold for the operators too."""

from typing import NamedTuple

import jax


# A tuple, since every call of a jitted function hashes it.
class Switches(NamedTuple):
    """Each field is a flag that is on by default."""

    winograd: bool = True
    fuse: bool = True


# Part of jit's cache keys. Read it while lowering: a primitive's options and our own caches must
# not hold its value, since they outlive a change.
switches = jax.make_user_context(default_value=Switches())
