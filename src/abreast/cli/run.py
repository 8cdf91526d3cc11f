"""`abreast run`: start a script once per device, on one node or several."""

from __future__ import annotations

import argparse
import os
import re
import sys
from typing import TYPE_CHECKING

from abreast.errors import SetupError

if TYPE_CHECKING:
    from abreast.launcher.elastic import Nodes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    parser.epilog = (
        "Example: abreast run --devices 2 train.py --lr 0.1. Under srun, the node options are read from Slurm."
    )
    add = parser.add_argument
    add("--devices", default="auto", metavar="N", help="processes on this node (default: one per accelerator, or 1)")
    add("--nodes", metavar="N|MIN:MAX", help="how many nodes; a range lets them come and go (default: NNODES, or 1)")
    add("--node-rank", type=int, metavar="R", help="this node's number, from 0 (default: NODE_RANK)")
    add("--address", metavar="HOST:PORT", help="where node 0 listens (default: MASTER_ADDR and MASTER_PORT)")
    add("--restarts", type=int, default=0, metavar="N", help="how often to start again after a failure (default: 0)")
    add("--timeout", type=float, default=1800, metavar="S", help="seconds to wait for the other nodes (default: 1800)")
    add("-m", "--module", action="store_true", help="SCRIPT is a module's name, as for python -m")
    add("script", metavar="SCRIPT", help="the Python file to run")
    add("arguments", metavar="ARGS", nargs=argparse.REMAINDER, help="passed to the script").required = False


def run(arguments: argparse.Namespace) -> int:
    if not arguments.module and not os.path.exists(arguments.script):
        raise SetupError(f"There is no script {arguments.script!r}. Options of `abreast run` go before its name.")
    if arguments.restarts < 0:
        raise SetupError(f"--restarts must be at least 0, not {arguments.restarts}.")
    from abreast.launcher.elastic import run_node
    from abreast.launcher.process_group import check_timeout

    check_timeout("--timeout", arguments.timeout)
    command = [sys.executable, "-u", *(["-m"] if arguments.module else []), arguments.script, *arguments.arguments]
    processes, nodes = _processes(arguments.devices), _nodes(arguments)
    script = None if arguments.module else arguments.script
    return run_node(command, script, processes, nodes, restarts=arguments.restarts, timeout=arguments.timeout)


def _processes(devices: str) -> int:
    from abreast.launcher.plan import MAX_DEVICES
    from abreast.launcher.process_group import find_hardware

    if devices == "auto":
        return find_hardware().count or 1
    if not re.fullmatch("[0-9]{1,9}", devices) or not 1 <= int(devices) <= MAX_DEVICES:
        raise SetupError(f"--devices must be a count from 1 to {MAX_DEVICES} or 'auto', not {devices!r}.")
    return int(devices)


def _nodes(arguments: argparse.Namespace) -> Nodes:
    from abreast.launcher.elastic import Nodes
    from abreast.launcher.environment import detect, detection_is_on

    environ = dict(os.environ) if detection_is_on(os.environ) else {}
    known = {name: environ.pop(name, "") for name in ("NODE_RANK", "NNODES", "WORLD_SIZE")}
    known |= {name: environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT")}
    if (outer := detect(environ)) is not None and outer.size > 1:
        if (outer.local_size or 1) > 1:
            raise SetupError(
                f"{outer.launcher} has started {outer.local_size} processes on this node, each to start its own. "
                "Start `abreast run` once per node, or run the script without it."
            )
        known = {"NODE_RANK": outer.rank, "NNODES": outer.size, "MASTER_ADDR": outer.address, "MASTER_PORT": outer.port}  # type: ignore[dict-item]
    rank = str(known["NODE_RANK"] if arguments.node_rank is None else arguments.node_rank)
    counts = re.fullmatch("([0-9]{1,6})(?::([0-9]{1,6}))?", text := str(arguments.nodes or known["NNODES"] or 1))
    least, most = (int(counts[1]), int(counts[2] or counts[1])) if counts else (0, 0)
    if not 1 <= least <= most:
        raise SetupError(f"--nodes (or NNODES) must be a count or a range such as 2:4, not {text!r}.")
    if rank and not (re.fullmatch("[0-9]{1,6}", rank) and int(rank) < most):
        raise SetupError(f"--node-rank (or NODE_RANK) must be from 0 to {most - 1} with --nodes {text}, not {rank}.")
    if most == 1 and not arguments.address:
        return Nodes()
    if not rank and least == most > 1:
        raise SetupError(f"--nodes {text} needs --node-rank (or NODE_RANK): 0 on the node at --address, 1 on the next.")
    address = arguments.address or f"{known['MASTER_ADDR'] or ''}:{known['MASTER_PORT']}"
    host, _, port = address.rpartition(":")
    if not host or not re.fullmatch("[0-9]{1,5}", port) or not 0 < int(port) < 65536:
        raise SetupError(f"--address (or MASTER_ADDR and MASTER_PORT) must give node 0's HOST:PORT, not {address!r}.")
    return Nodes(least, most, int(rank) if rank else 0 if most == 1 else None, host.strip("[]"), int(port))
