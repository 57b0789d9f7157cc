"""Encodes and decodes the checkpoint files that docs/format.md specifies."""
