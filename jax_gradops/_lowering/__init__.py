"""Turns primitives into FFI calls or `lax` operations."""
