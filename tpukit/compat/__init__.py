"""Isolates all use of private Keras, TensorFlow and JAX API. A contract test covers each use."""
