"""Fused loops, which only the pass over a whole program makes, and only for CPUs.

They come after differentiation and batching, so they need no spec and no such rules.
"""
