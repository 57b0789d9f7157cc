"""Exports models in formats that load on other machines."""
