"""Explanations of known error messages."""
