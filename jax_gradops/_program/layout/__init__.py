"""Runs a channels-first network with its channels last, where kernels are faster and can chain.

`forms.py` knows how each kind of node is written in that layout. `choice.py` finds the groups of
nodes that pass images to one another, and moves those that gain more than their edges cost.
"""
