"""The `abreast` command. Each subcommand is a module with `add_arguments(parser)` and `run(arguments) -> int`."""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Sequence
from importlib import import_module

from abreast.errors import AbreastError
from abreast.version import __version__

COMMANDS = {
    "run": "run a script on several processes or nodes",
    "doctor": "show devices, versions and the plan, and test the collectives and training",
    "verify": "check that a script gives a plain loop's result on one process and on several",
    "report": "write one HTML page about run folders",
    "inspect": "describe a checkpoint and check that it is whole",
    "export": "write a checkpoint's weights to one file",
    "bench": "measure the collectives",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="abreast",
        description="Train PyTorch models on any hardware, with the result of one device.",
        epilog="Exit codes: 0 success, 1 a check or the job failed, 2 bad input, 130 interrupted.",
    )
    parser.add_argument("--version", action="version", version=f"abreast {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if words[:1] == [name]:  # only the chosen command's imports are paid for
            import_module(f"abreast.cli.{name}").add_arguments(command)
    arguments = parser.parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe on Windows cannot encode every path
    try:
        return import_module(f"abreast.cli.{words[0]}").run(arguments)
    except (AbreastError, OSError) as error:
        print(f"abreast {words[0]}: {error}", file=sys.stderr)
        return 2 if isinstance(error, (ValueError, OSError)) else 1
    except KeyboardInterrupt:
        return 130
