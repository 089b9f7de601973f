"""Times jax_gradops beside stock JAX and PyTorch: `python -m benchmarks --help`."""
