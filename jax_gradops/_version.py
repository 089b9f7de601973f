"""The package's version, which the extension's must equal."""

__version__ = "0.3.0"
