"""Tests of explain, profile and the commands."""
