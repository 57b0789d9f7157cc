"""Shared test helpers and the real servers that tests run on loopback."""
