"""Fused loops, which only the pass over a whole program makes, and only for one CPU device.

They come after differentiation, batching and sharding, so they need no spec and no such rules.
"""
