"""Decides what is fused, stored, computed again and overwritten. Start at `scheduler.py`."""
