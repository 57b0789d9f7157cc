"""Commits, reads and deletes the checkpoints of one run."""
