"""The package's version, which the extension's must equal."""

__version__ = "0.1.0"
