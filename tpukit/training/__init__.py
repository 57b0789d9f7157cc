"""Implements `SafeCheckpoint`, which saves Keras training and resumes it exactly."""
