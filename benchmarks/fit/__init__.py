"""Fits the rates by which enable() chooses between our kernels and XLA."""
