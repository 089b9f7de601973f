"""Tests of compare, explain, profile and the commands."""
