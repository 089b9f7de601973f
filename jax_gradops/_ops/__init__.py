"""One folder for each family of operators. Those that need them use these file names:

options.py      The checked, hashable arguments that its primitives carry.
primitives.py   The primitives and their derivatives, and the spec that each is made from: its
                arrays, FFI target, attributes and default routes.
specs.py        Those specs, where they are long or other files read them.
lax_route.py    The same computations in `lax` operations, for where no kernel serves.
calls.py        What its public functions share.
takeover.py     Tells `enable()` which `lax` operations it replaces. `__init__.py` imports it.
"""
