"""Runs the command line as `python -m tpukit`."""

import sys

from tpukit.cli import main

sys.exit(main())
