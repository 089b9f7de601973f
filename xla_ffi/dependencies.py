"""Tells the build what the package needs at run time, which follows from the headers that it used.

These are the hooks of a `[[tool.dynamic-metadata]]` provider in pyproject.toml.
"""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    # Only `==` may name a local version, such as "0.11.1+selfbuilt".
    built_against = version("jaxlib").partition("+")[0]
    return {"dependencies": [*settings["others"], f"jaxlib>={built_against}"]}


def dynamic_wheel(settings: Mapping[str, Any]) -> dict[str, bool]:
    """So that installers do not take the sdist's answer for that of a wheel built from it."""
    return {"dependencies": True}
