"""Resizing of (P, N, *spatial, C) arrays."""
