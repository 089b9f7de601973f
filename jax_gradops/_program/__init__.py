"""The pass over a whole program, which `enable()` runs as a CPU program is lowered.

By then the program is differentiated and batched, so the pass needs no rules for either, and knows
no library. `graph.py` has the form on which it works, `pipeline.py` lists the rewrites, and each
other file is one of them.
"""
