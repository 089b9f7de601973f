"""Convolutions and their bias.

Activations are (P, N, *spatial, C), weights (P, *window, C_in/groups, C_out) and biases (P, C),
unless the options name another layout.
"""

from jax_gradops._ops.conv import takeover, together  # noqa: F401 (they register themselves)
