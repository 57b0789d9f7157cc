"""Wraps the private API of Keras 3 and tf_keras."""
