"""Contract tests for the framework internals that tpukit/compat uses, on the installed versions.

`make lint` rejects a private name in tpukit/compat that no test in this package uses.
"""
