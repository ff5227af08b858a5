"""Runs the `divnas` command as `python -m divnas_tune`."""

import sys

from divnas_tune.cli.main import main

sys.exit(main())
