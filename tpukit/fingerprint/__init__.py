"""Computes what identifies a run, and selects the stored run that a `fit` call continues."""
