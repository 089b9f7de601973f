"""Runs an attention's products and softmax as product chains, so that no scores are stored.

scores.py   Finds the values that a softmax's scores lead to, and how they lie.
terms.py    Says how each follows from arrays in memory.
links.py    Turns terms into a chain's products and loops.
emit.py     Finds where a chain's matrices lie, and makes its node.
choice.py   Decides which attentions are taken.
"""
