"""Writes the instructions of fused loops."""
