"""Tests of the pass over whole programs."""
