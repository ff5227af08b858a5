"""The entry point of `divnas`: dispatches to a subcommand, and converts errors to exit statuses."""

import sys
import time
from collections.abc import Sequence
from importlib import import_module

from divnas_tune.cli.parser import build_parser
from divnas_tune.cli.signals import EXIT_INTERRUPTED, handle_interrupts

__all__ = ["build_parser", "main"]

EXIT_RUNTIME_ERROR = 1
EXIT_INVALID_INPUT = 2


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line `arguments`, by default those of the process, and return the exit status."""
    args = build_parser().parse_args(arguments)
    args.arguments = sys.argv[1:] if arguments is None else list(arguments)
    args.started_at = time.time()
    try:
        with handle_interrupts():
            # Importing the subcommand only now keeps NumPy, Ray and torch out of --help.
            import_module(f"divnas_tune.cli.commands.{args.command}").run_command(args)
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except (ValueError, OSError, RuntimeError) as error:
        # Join the lines without changing the spaces inside a quoted path.
        message = " ".join(filter(None, map(str.strip, str(error).splitlines())))
        print(f"divnas: {message}", file=sys.stderr)
        return EXIT_RUNTIME_ERROR if isinstance(error, RuntimeError) else EXIT_INVALID_INPUT
    return 0
