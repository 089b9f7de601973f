"""Turns elementwise chains, and the sums that they feed, into fused loops.

`selection.py` finds the regions, `storage.py` the values that are stored rather than computed
again, and `plan.py` gathers those and the sums into loops. `gain.py` weighs each region,
`choice.py` takes some, and `fuse.py` writes their loops.
"""
