"""What the tests share: inputs, references, comparisons and evidence that a kernel ran."""

import gc

# By default, the collector would run hundreds of times in each test.
gc.set_threshold(50_000)
