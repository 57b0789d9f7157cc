"""Wraps the private TensorFlow APIs that tpukit uses."""
