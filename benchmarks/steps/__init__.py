"""Times whole training steps: `python -m benchmarks.steps --help`."""
