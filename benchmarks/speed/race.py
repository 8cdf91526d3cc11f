"""Timing the sides in turn, and showing the ratios."""

import contextlib
import gc
import io
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping

import torch
import torch.distributed as dist

import abreast
from benchmarks.speed.sides import Setting
from benchmarks.speed.works import Work

Times = dict[str, list[float]]


def race(work: Work, sides: Mapping[str, Callable[..., None]], rounds: int, device: str = "cpu") -> Times:
    """Seconds for a whole fit. Each round runs every side once, in a new order; the first round only warms up."""
    torch.set_num_threads(1)
    world = abreast.world()
    setting = Setting(work, work.dataset(), device, world.rank, world.size)
    times: Times = {name: [] for name in sides}
    for number in range(rounds + 1):
        for name in random.Random(number).sample(list(sides), len(sides)):
            torch.manual_seed(0)
            model = work.model().to(device)
            gc.collect()
            gc.freeze()  # or each side would pay to walk the objects of the libraries that the others import
            world.barrier()
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                began = time.perf_counter()
                sides[name](model, setting)
                if device != "cpu":
                    torch.accelerator.synchronize()
                seconds = time.perf_counter() - began
            times[name].append(max(world.all_gather_object(seconds)))
    return {name: seconds[1:] for name, seconds in times.items()}


@contextlib.contextmanager
def process_group() -> Iterator[None]:
    """What torchrun would have given the other libraries, in a worker of abreast's."""
    world = abreast.world()
    with tempfile.TemporaryDirectory() as folder:
        path = world.broadcast_object(os.path.join(folder, "store"))
        ranks = {"RANK": world.rank, "LOCAL_RANK": world.rank, "WORLD_SIZE": world.size, "LOCAL_WORLD_SIZE": world.size}
        os.environ.update({name: str(value) for name, value in ranks.items()})
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GLOO_SOCKET_IFNAME="lo")
        dist.init_process_group("gloo", store=dist.FileStore(path, world.size), rank=world.rank, world_size=world.size)
        yield
        dist.destroy_process_group()
        world.barrier()


def race_in_pair(work: Work, sides: Mapping[str, Callable[..., None]], rounds: int) -> Times:
    def in_worker() -> Times:
        with process_group():
            return race(work, sides, rounds)

    return abreast.launch(in_worker, devices=["cpu", "cpu"])[0]


def ratio(slower: list[float], faster: list[float]) -> str:
    """The median of the rounds' ratios, with the quartiles."""
    low, middle, high = statistics.quantiles([a / b for a, b in zip(slower, faster, strict=True)], method="inclusive")
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


def show(work: Work, times: Times) -> None:
    base, limit, *_ = times
    print(f"\n{work.title}: {base} takes {statistics.median(times[base]) / work.steps * 1000:.3g} ms a step")
    for name, seconds in list(times.items())[1:]:
        against = f"   {ratio(times[limit], seconds)} x {limit}" if name.startswith("abreast") else ""
        print(f"  {name:22}{ratio(times[base], seconds)} x {base}{against}", flush=True)
