"""The primitives, with their shape, derivative and batching rules.

Activations are (P, N, *spatial, C), weights (P, *window, C_in/groups, C_out) and biases (P, C).
P counts independent problems; an operand with P = 1 is shared by all of them. Padding takes
any axes after P. Convolutions, im2col and col2im also take other layouts, named in their options.
"""
