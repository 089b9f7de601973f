"""What `python -m benchmarks --device gpu` does differently."""
