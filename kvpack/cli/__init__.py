"""The command line. Each verb is a short call into the library. Only this package uses typer and rich."""

import sys

from kvpack.cli import warm


def main() -> None:
    if (status := warm.run_command(sys.argv[1:])) is not None:
        sys.exit(status)
    from kvpack.cli import held, verbs  # Importing these takes longer than a warm process needs for a search.

    try:
        verbs.run(sys.argv[1:])
    finally:
        held.latest.clear()
