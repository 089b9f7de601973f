"""Shows how training steps scale with the number of cores."""
