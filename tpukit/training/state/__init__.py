"""Defines the state components that a checkpoint of `fit` contains."""
