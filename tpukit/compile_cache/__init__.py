"""Keeps the programs that JAX compiled, on local disk and across VMs."""
