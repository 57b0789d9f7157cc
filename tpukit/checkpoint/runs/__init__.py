"""Finds and displays the runs in a checkpoint directory."""
