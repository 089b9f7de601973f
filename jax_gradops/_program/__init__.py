"""The pass over a whole program, which `enable()` runs as a CPU program is lowered.

By then the program is differentiated and batched, so the pass needs no rules for either, and knows
no library. `pipeline.py` lists the rewrites. They work on `bodies.py` and `graph.py`, and ask
`views.py`, `twins.py` and `streaming.py` about the program. Each other file is a rewrite.
"""
