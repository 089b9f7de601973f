"""Runs `lax`'s convolutions and pools on our primitives, for `enable()` and `jax_gradops.lax`."""
