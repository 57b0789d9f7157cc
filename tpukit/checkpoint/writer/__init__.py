"""Takes snapshots of the training state and writes them in the background."""
