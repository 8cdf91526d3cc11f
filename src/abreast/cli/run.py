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
    from abreast.launcher.environment import Pods


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    parser.epilog = "Example: abreast run --devices 2 train.py --lr 0.1. Under srun or Kubeflow, no option is needed."
    add = parser.add_argument
    add("--devices", default="auto", metavar="N", help="processes on this node (default: one per accelerator, or 1)")
    add("--nodes", metavar="N|MIN:MAX", help="how many nodes; a range lets them come and go (default: NNODES, or 1)")
    add("--node-rank", type=int, metavar="R", help="this node's number, from 0 (default: NODE_RANK)")
    add("--address", metavar="HOST:PORT", help="where node 0 listens (default: MASTER_ADDR and MASTER_PORT)")
    add("--restarts", type=int, metavar="N", help="how often to start again after a failure (default: 0)")
    add("--timeout", type=float, default=1800, metavar="S", help="seconds to wait for the other nodes (default: 1800)")
    add("-m", "--module", action="store_true", help="SCRIPT is a module's name, as for python -m")
    add("script", metavar="SCRIPT", help="the Python file to run")
    add("arguments", metavar="ARGS", nargs=argparse.REMAINDER, help="passed to the script").required = False


def run(arguments: argparse.Namespace) -> int:
    from abreast.launcher.elastic import refuse_node, run_node
    from abreast.launcher.environment import read_pods
    from abreast.launcher.process_group import check_timeout

    check_timeout("--timeout", arguments.timeout)
    pods = read_pods(os.environ)
    nodes = _nodes(arguments, pods)
    command = [sys.executable, "-u", *(["-m"] if arguments.module else []), arguments.script, *arguments.arguments]
    restarts = (pods.restarts if pods else 0) if arguments.restarts is None else arguments.restarts
    try:
        if not arguments.module and not os.path.exists(arguments.script):
            raise SetupError(f"There is no script {arguments.script!r}. Options of `abreast run` go before its name.")
        if restarts < 0:
            raise SetupError(f"--restarts must be at least 0, not {restarts}.")
        processes = _processes(arguments.devices, pods)
    except SetupError as error:
        refuse_node(command, nodes, str(error), timeout=arguments.timeout)
        raise
    script = None if arguments.module else arguments.script
    return run_node(command, script, processes, nodes, restarts=restarts, timeout=arguments.timeout)


def _processes(devices: str, pods: Pods | None) -> int:
    from abreast.launcher.plan import MAX_DEVICES
    from abreast.launcher.process_group import find_hardware

    if devices == "auto":
        return (pods and pods.processes) or find_hardware().count or 1
    if not re.fullmatch("[0-9]{1,9}", devices) or not 1 <= int(devices) <= MAX_DEVICES:
        raise SetupError(f"--devices must be a count from 1 to {MAX_DEVICES} or 'auto', not {devices!r}.")
    return int(devices)


def _nodes(arguments: argparse.Namespace, pods: Pods | None) -> Nodes:
    from abreast.launcher.elastic import Nodes
    from abreast.launcher.environment import detect, detection_is_on, node_counts

    environ = dict(os.environ) if detection_is_on(os.environ) else {}
    known = {name: environ.pop(name, "") for name in ("NODE_RANK", "NNODES")}
    if environ.get("RANK", "") in ("", "-1"):  # with a RANK, it counts the processes that were started like this one
        environ.pop("WORLD_SIZE", None)
    known |= {name: environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT")}
    if pods is not None:
        known = {"NODE_RANK": "" if pods.rank is None else str(pods.rank), "MASTER_ADDR": pods.address}
        known |= {"NNODES": f"{pods.least}:{pods.most}".removeprefix(f"{pods.most}:"), "MASTER_PORT": str(pods.port)}
    elif (outer := detect(environ)) is not None and outer.size > 1:
        if (outer.local_size or 1) > 1:
            raise SetupError(
                f"{outer.launcher} has started {outer.local_size} processes on this node, each to start its own. "
                "Start `abreast run` once per node, or run the script without it."
            )
        known = {"NODE_RANK": outer.rank, "NNODES": outer.size, "MASTER_ADDR": outer.address, "MASTER_PORT": outer.port}  # type: ignore[dict-item]
    rank = str(known["NODE_RANK"] if arguments.node_rank is None else arguments.node_rank)
    if not (counts := node_counts(text := str(arguments.nodes or known["NNODES"] or 1))):
        raise SetupError(f"--nodes (or NNODES) must be a count or a range such as 2:4, not {text!r}.")
    least, most = counts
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
