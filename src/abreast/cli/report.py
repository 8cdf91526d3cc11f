"""`abreast report`: one HTML page about run folders."""

from __future__ import annotations

import argparse
import os
import sys

from abreast.errors import SetupError
from abreast.report.page import MAX_RUNS, damage, page
from abreast.report.reading import RunLog
from abreast.storage.paths import Content, as_location, reach, write


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The page holds curves, hyperparameters, images, texts and events, and needs no other file."
    parser.add_argument(
        "runs",
        nargs="+",
        type=as_location,
        metavar="RUN_DIR",
        help=f"a run's folder, URL or log; up to {MAX_RUNS} are compared",
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="where to write, or - for standard output (default: report.html, in the run folder if there is just one)",
    )


def run(arguments: argparse.Namespace) -> int:
    if len(arguments.runs) > MAX_RUNS:
        raise SetupError(f"A page compares at most {MAX_RUNS} runs, not {len(arguments.runs)}. Name fewer.")
    logs = list({log.path.resolve(): log for log in map(RunLog, arguments.runs)}.values())
    output = as_location(arguments.output or (logs[0].path.parent if len(logs) == 1 else ""))
    if arguments.output:
        reach(output)
    if output.is_dir() or str(arguments.output).endswith(("/", os.sep)):
        output /= "report.html"
    if any(output.resolve() == log.path.resolve() for log in logs):
        raise SetupError(f"{output} is a run's log, and the page would replace it. Name another output.")
    for log in logs:
        if log.damaged:
            print(f"abreast report: {log.path.parent}: {damage(log)}", file=sys.stderr)
    data = page(logs).encode()
    if str(output) == "-":
        sys.stdout.buffer.write(data)
        return 0
    write(output, Content.of(data), sync=False)
    print(output)
    return 0
