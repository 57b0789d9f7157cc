"""Wraps the private API of JAX."""
