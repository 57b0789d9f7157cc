"""Implements checkpointing without Keras; docs/format.md lists the format's invariants."""
