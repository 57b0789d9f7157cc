"""Detects the loss of a remote TensorFlow worker, and resumes within the same `fit` call."""
