"""The versions that results and checkpoints record."""

__version__ = "0.2.0"
