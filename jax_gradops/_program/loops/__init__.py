"""Turns elementwise chains, and the sums that they feed, into fused loops.

`selection.py` chooses the equations, `storage.py` the values that are stored rather than computed
again, and `fuse.py` gathers those values and the sums into loops.
"""
