"""Saves and restores the read position of each type of `fit` input."""
