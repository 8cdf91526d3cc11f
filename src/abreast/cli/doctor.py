"""`abreast doctor`: what is here, what would be chosen, and whether the collectives and training work."""

from __future__ import annotations

import argparse
import os
import platform
import shutil
import sys
import time
from importlib import metadata
from typing import TYPE_CHECKING

from abreast.errors import SetupError
from abreast.version import __version__

if TYPE_CHECKING:
    from abreast.launcher import Devices, Plan

OPTIONAL = ("torch-xla", "horovod", "tensorboard", "mlflow", "mlflow-skinny", "wandb", "torchmetrics", "pandas")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "To check a cluster, start it as you would a script: srun abreast doctor, torchrun -m abreast doctor."
    )
    add = parser.add_argument
    add("--devices", default="auto", help="a count, a kind, or a list such as cuda:0,cuda:2 (default: auto)")
    add("--strategy", default="auto", help="a strategy's name (default: auto)")
    add("--timeout", type=float, default=120, metavar="S", help="seconds to wait for other ranks (default: 120)")
    add(
        "--train",
        action="store_true",
        help="also train a small model with each strategy and precision that fits, and compare with a plain loop",
    )


def run(arguments: argparse.Namespace) -> int:
    from abreast.launcher import launch, plan_for
    from abreast.launcher.process_group import check_timeout
    from abreast.strategies import resolve

    check_timeout("--timeout", arguments.timeout)
    devices = _devices(arguments.devices)
    try:
        plan = plan_for(devices, resolve(arguments.strategy).needs)
    except SetupError:
        _show(_machine())
        raise
    if plan.is_main:
        machine = _machine()
        if plan.device_kind == "xla":  # which may be a TPU, or only XLA's CPU device
            machine["accelerator"] = f"xla, with PJRT_DEVICE={os.environ.get('PJRT_DEVICE')}"
        _show({**machine, "launcher": _launcher(plan), "plan": plan.describe()})
    alone = arguments.devices == "auto" and plan.size == 1 and plan.cluster is None and plan.device_kind == "cpu"
    if alone and os.name == "posix":  # Windows cannot start workers
        devices = 2  # one process has nobody to exchange anything with
    reports = launch(
        _examine, arguments.timeout, devices=devices, strategy=arguments.strategy, timeout=arguments.timeout
    )
    if plan.is_main:
        _show({f"rank {rank}": place for rank, (place, _, _) in enumerate(reports)})
        for outcome in reports[0][2]:
            _show({"self-test": outcome})
    if len({versions for _, versions, _ in reports}) > 1:
        shown = "; ".join(f"rank {rank} has {versions}" for rank, (_, versions, _) in enumerate(reports))
        print(
            f"abreast doctor: the ranks' versions differ, so install the same on each node: {shown}.", file=sys.stderr
        )
        return 1
    if not arguments.train:
        return 0
    from abreast.cli.training_check import check_training

    plan = plan_for(devices, resolve(arguments.strategy).needs)
    return 0 if check_training(plan, devices, arguments.strategy, arguments.timeout) else 1


def _devices(text: str) -> Devices:
    if text.isascii() and text.isdecimal() and len(text) < 10:
        return int(text)
    return [name.strip() for name in text.split(",")] if "," in text else text


def _examine(timeout: float) -> tuple[str, str, list[str]]:
    """Runs on every rank: where it is, its versions, and what passed."""
    import torch

    from abreast import comm
    from abreast.launcher import join, plan_for, world
    from abreast.strategies.needs import Needs

    worlds = [world()]
    if comm.transport_name(worlds[0]) == "shm":  # torch.distributed takes over when shared memory runs out
        worlds.append(join(plan_for("cpu", Needs(transport="torch")), timeout=timeout))
    outcomes = []
    for each in worlds:
        began = time.perf_counter()
        checks = each.self_test()
        ranks, seconds = f"{each.size} rank{'s' * (each.size > 1)}", time.perf_counter() - began
        outcomes.append(f"{comm.transport_name(each)}: {checks} checks passed on {ranks} in {seconds:.1f} s")
    here, threads = worlds[0], torch.get_num_threads()
    place = f"{platform.node()}, node {here.node_rank}, {here.device}, {threads} thread{'s' * (threads > 1)}"
    return place, f"abreast {__version__}, torch {torch.__version__}", outcomes


def _machine() -> dict[str, str]:
    import psutil
    import torch
    import torch.distributed as dist

    from abreast.comm.cores import core_count
    from abreast.launcher.process_group import find_hardware

    hardware, memory = find_hardware(), psutil.virtual_memory()
    backends = [
        name for name in ("gloo", "nccl", "xccl", "mpi") if dist.is_available() and dist.is_backend_available(name)
    ]
    cuda = f", CUDA {torch.version.cuda}" if torch.version.cuda else ""
    rows = {
        "abreast": __version__,
        "python": f"{platform.python_version()} at {sys.executable}",
        "torch": f"{torch.__version__}{cuda}; distributed: {', '.join(backends) or 'none'}",
        "optional": ", ".join(f"{name} {version}" for name in OPTIONAL if (version := _version(name))) or "none",
        "system": f"{platform.system()} {platform.release()} on {platform.machine()}",
        "cpu": f"{core_count()} usable cores; {_size(memory.available)} of {_size(memory.total)} memory free",
    }
    if os.path.isdir("/dev/shm"):
        rows["/dev/shm"] = f"{_size(shutil.disk_usage('/dev/shm').free)} free"
    rows["accelerator"] = "none" if hardware.kind == "cpu" else hardware.kind
    for index in range(hardware.count if hardware.kind in ("cuda", "xpu") else 0):
        card = torch.get_device_module(hardware.kind).get_device_properties(index)
        rows[f"{hardware.kind}:{index}"] = f"{card.name}, {_size(card.total_memory)}"
    return rows


def _launcher(plan: Plan) -> str:
    from abreast.launcher.environment import SWITCH, detection_is_on

    if (cluster := plan.cluster) is None:
        return "none" if detection_is_on(os.environ) else f"not looked for ({SWITCH}={os.environ[SWITCH]})"
    where = f"{cluster.address}, port {cluster.port}" if cluster.address else "this host"
    return f"{cluster.launcher} ({cluster.source}); rank 0 is at {where}"


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def _show(rows: dict[str, str]) -> None:
    print("".join(f"{name:<12} {value}\n" for name, value in rows.items()), end="", flush=True)
