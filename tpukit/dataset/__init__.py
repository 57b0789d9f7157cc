"""Stages or caches datasets in a location that training can read."""
