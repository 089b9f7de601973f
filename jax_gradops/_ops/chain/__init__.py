"""Chains of loops and layers. Like fused loops, only the pass over a whole program makes them."""
