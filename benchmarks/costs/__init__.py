"""Times what enable() and transformations cost: `python -m benchmarks.costs --help`."""
