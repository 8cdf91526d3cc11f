"""`abreast bench`: the latency and bandwidth of each collective on each transport, with the results checked."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from abreast.errors import CollectiveError, SetupError

if TYPE_CHECKING:
    from torch import Tensor

    from abreast.comm import World

COLLECTIVES = ("all_reduce", "all_gather", "broadcast", "reduce_scatter", "all_to_all", "barrier")
TRANSPORTS = ("shm", "torch", "threads", "raw", "horovod")
UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30}
LARGEST = 2**30
WARM_UP = 3
SECONDS_PER_ROW = 0.25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--devices", help="a count, or a kind such as cuda (default: all accelerators, else 2 CPUs)")
    parser.add_argument("--collectives", nargs="+", choices=COLLECTIVES, default=COLLECTIVES, metavar="NAME")
    parser.add_argument("--transports", nargs="+", choices=TRANSPORTS, metavar="NAME", help="default: all but horovod")
    parser.add_argument(
        "--sizes", nargs="+", type=_size, default=[2**10, 2**16, 2**20, 2**24], help="bytes per rank, as in 1K 16M"
    )
    parser.add_argument("--repeats", type=_repeats, help="timed calls per row (default: as many as fit in 0.25 s)")
    parser.add_argument("--json", action="store_true", help="print JSON and not a table")
    parser.epilog = (
        f"Collectives: {', '.join(COLLECTIVES)}. Transports: {', '.join(TRANSPORTS)}; raw is torch.distributed's own "
        "all_reduce, for comparison. Under a launcher such as torchrun it measures that job's ranks."
    )


def run(arguments: argparse.Namespace) -> int:
    import torch

    from abreast.launcher import launch, plan_for, world
    from abreast.strategies.needs import Needs

    needs = {
        "shm": Needs(transport="shm"),
        "torch": Needs(transport="torch"),
        "threads": Needs("dp", replicas="threads"),
        "raw": Needs(transport="torch", process_group=True),
        "horovod": Needs("horovod", transport="horovod"),
    }
    devices: Any = arguments.devices or ("auto" if plan_for("auto", Needs()).size > 1 else 2)
    devices = int(devices) if re.fullmatch(r"-?[0-9]+", str(devices)) else devices
    plan = plan_for(devices, Needs())
    rows = []
    usual = TRANSPORTS[:-1] if plan.size > 1 else ("torch",)  # one rank exchanges nothing, on any of them
    for transport in arguments.transports or usual:
        names = [name for name in arguments.collectives if transport != "raw" or name == "all_reduce"]
        if not names and arguments.transports:
            raise SetupError("The raw transport has all_reduce only. Add it to --collectives.")
        try:
            if names:
                job = (transport == "raw", names, arguments.sizes, arguments.repeats)
                with _stdout_to_stderr():
                    rows += launch(measure, *job, devices=devices, strategy=needs[transport])[0]
        except SetupError as error:
            if arguments.transports:
                raise
            print(f"abreast bench: leaving out {transport}: {str(error).splitlines()[0]}", file=sys.stderr)
    if not rows:
        raise SetupError("No transport works with these devices.")
    report = {"ranks": plan.size, "device": plan.device_kind, "torch": torch.__version__, "results": rows}
    world().print(json.dumps(report, indent=1) if arguments.json else _table(report))
    return 0


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Some releases of gloo and NCCL greet on standard output, which would spoil the JSON."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def measure(raw: bool, names: list[str], sizes: list[int], repeats: int | None) -> list[dict[str, Any]]:
    import torch

    from abreast.comm import transport_name
    from abreast.launcher import world

    here, rows = world(), []
    transport = ("raw " if raw else "") + transport_name(here)
    for name in names:
        for size in [0] if name == "barrier" else sizes:
            x, expected, moved = _case(here, name, size // 4)
            seconds, result = _time(here, _caller(here, name, x, raw), repeats)
            if raw:  # it sums in place, so the timed calls were given zeros
                torch.distributed.all_reduce(result := x.clone())
            if not here.all_reduce(torch.tensor(result is expected or torch.equal(result, expected)), "min"):
                raise CollectiveError(f"{name} of {size} bytes gave wrong values on the {transport} transport.")
            p50, p90, p99 = seconds.quantile(seconds.new_tensor([0.5, 0.9, 0.99])).tolist()
            row = {"collective": name, "transport": transport, "bytes": x.nbytes, "repeats": len(seconds)}
            times = {"p50_us": p50 * 1e6, "p90_us": p90 * 1e6, "p99_us": p99 * 1e6}
            rows.append({**row, **times, "bus_gb_per_s": moved * x.nbytes / p50 / 1e9})
    return rows


def _case(world: World, name: str, numel: int) -> tuple[Tensor, Any, float]:
    """This rank's input, the right result, and how many times its bytes cross a rank's link (as nccl-tests count)."""
    import torch

    rank, size = world.rank, world.size
    base = (torch.arange(numel, device=world.device) % 251).float()
    total, others = base * size + sum(range(size)), (size - 1) / size
    cases: dict[str, Callable[[], tuple[Any, float]]] = {
        "all_reduce": lambda: (total, 2 * others),
        "all_gather": lambda: (torch.cat([base + other for other in range(size)]), size - 1),
        "broadcast": lambda: (base, 1),
        "reduce_scatter": lambda: (total.tensor_split(size)[rank], others),
        "all_to_all": lambda: (torch.cat([base.tensor_split(size)[rank] + other for other in range(size)]), others),
        "barrier": lambda: (None, 0),
    }
    return base + rank, *cases[name]()


def _caller(world: World, name: str, x: Tensor, raw: bool) -> Callable[[], Any]:
    import torch

    if raw:
        zeros = torch.zeros_like(x)
        return lambda: torch.distributed.all_reduce(zeros)
    method = getattr(world, name)
    return method if name == "barrier" else lambda: method(x)


def _time(world: World, call: Callable[[], Any], repeats: int | None) -> tuple[Tensor, Any]:
    """The seconds that each call took on its slowest rank, and the last result."""
    import torch

    def timed(count: int) -> tuple[Tensor, Any]:
        seconds = []
        world.barrier()
        for _ in range(count):
            began = time.perf_counter()
            result = call()
            if world.device.type != "cpu":
                torch.accelerator.synchronize(world.device)
            seconds.append(time.perf_counter() - began)
        return world.all_reduce(torch.tensor(seconds, dtype=torch.float64), "max"), result

    guess = timed(WARM_UP)[0].min().item()
    return timed(repeats or max(10, min(2000, int(SECONDS_PER_ROW / guess))))


def _table(report: dict[str, Any]) -> str:
    lines = [
        f"{report['ranks']} ranks on {report['device']}, float32, torch {report['torch']}; every result was checked",
        f"{'collective':<16}{'transport':<14}{'size':>8}{'p50 us':>11}{'p90 us':>11}{'p99 us':>11}{'bus GB/s':>10}",
    ]
    for row in sorted(report["results"], key=lambda row: (COLLECTIVES.index(row["collective"]), row["bytes"])):
        unit = max((unit for unit in UNITS if row["bytes"] % UNITS[unit] == 0), key=UNITS.__getitem__)
        size = f"{row['bytes'] // UNITS[unit]} {unit}{'iB' if unit else 'B'}" if row["bytes"] else "-"
        times = "".join(f"{row[key]:>11.1f}" for key in ("p50_us", "p90_us", "p99_us"))
        lines.append(f"{row['collective']:<16}{row['transport']:<14}{size:>8}{times}{row['bus_gb_per_s']:>10.3f}")
    return "\n".join(lines)


def _size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,12}) ?([KMG]?)(?:I?B)?", text.upper())
    size = int(match[1]) * UNITS[match[2]] if match else 0
    if size % 4 or not 4 <= size <= LARGEST:
        raise argparse.ArgumentTypeError(f"{text!r} is not a multiple of 4 bytes up to 1G, such as 256, 64K or 16M")
    return size


def _repeats(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,7}", text) or not 1 <= int(text) <= 10**6:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 1000000")
    return int(text)
