"""What is not a step: start-up, memory, and how time grows with the size of the job."""

import dataclasses
import gc
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader, TensorDataset

import abreast
from benchmarks.speed import sides, works
from benchmarks.speed.race import process_group, race, ratio

TENSORS = 100, 1000, 10_000
START = """
import json, time
began = time.time()
import torch
torch_ready = time.time()
import abreast
abreast.Trainer
ready = time.time()
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.AdamW(model.parameters())
seconds = {"import torch": torch_ready - began, "import abreast, with the Trainer": ready - torch_ready}
for call in ("first", "later"):
    began = time.time()
    step = lambda model, x: abreast.Output(model(x).mean(), logs={"waited": time.time() - began})
    history = abreast.Trainer(model, optimizer, step, devices=["cpu"] * 2, progress=False).fit([torch.ones(2, 4)])
    seconds[f"{call} fit on 2 processes, to its first step"] = history[0]["waited"]
print(json.dumps(seconds))
"""


def start_up(rounds: int) -> None:
    runs = [json.loads(subprocess.check_output([sys.executable, "-c", START], timeout=120)) for _ in range(rounds)]
    print("\nStart-up, in seconds")
    for name in runs[0]:
        seconds = [run[name] for run in runs]
        print(f"  {name:48}{statistics.median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})")


def _peak(side: Callable[..., None], work: works.Work) -> float:
    """The most that this process's share of memory grew while it trained, in MB."""
    world, process = abreast.world(), psutil.Process()
    with process_group():
        setting = sides.Setting(work, work.dataset(), rank=world.rank, size=world.size)
        model, seen = work.model(), []
        first = next(model.parameters())  # backward reaches it last, when most gradients exist
        first.register_post_accumulate_grad_hook(lambda _: seen.append(process.memory_full_info().pss))
        model.register_forward_hook(lambda *_: seen.append(process.memory_full_info().pss))
        side(model, setting)
    return max(seen) / 1e6


def _own_memory(samples: int) -> float:
    def step(model: torch.nn.Module, batch: list[torch.Tensor]) -> abreast.Output:
        last = abreast.position().step == 19
        return abreast.Output(
            model(batch[0]).mean(), logs={"own": psutil.Process().memory_full_info().uss} if last else {}
        )

    model, loader = torch.nn.Linear(1000, 1), DataLoader(TensorDataset(torch.ones(samples, 1000)), 50)
    trainer = abreast.Trainer(model, sides.adamw(model), step, devices=["cpu"] * 2, progress=False)
    return trainer.fit(loader, steps=20)[0]["own"] / 1e6


def memory(rounds: int) -> None:
    print("\nMemory per process on 2 processes, in MB (proportional set size, at its peak)")
    for key in ("pair-wide", "pair-transformer"):
        work = dataclasses.replace(works.PAIR[key], steps=8)
        theirs, ours = (
            statistics.median(max(abreast.launch(_peak, side, work, devices=["cpu"] * 2)) for _ in range(rounds))
            for side in (sides.plain, partial(sides.ours, progress=False))
        )
        print(f"  {work.title.partition(',')[0]:28}DDP {theirs:.0f}, abreast {ours:.0f} ({ours / theirs:.2f} x)")
    print(f"  A 400 MB TensorDataset adds {_own_memory(100_000) - _own_memory(1000):.0f} MB to a worker's own memory")


def _growth(pair: tuple[works.Work, works.Work], rounds: int) -> str:
    """The two sizes take turns, so that a slow spell of the machine falls on both."""
    times = [[race(work, {"abreast": sides.ours}, 1)["abreast"][0] for work in pair] for _ in range(rounds)]
    return ratio([many for _, many in times], [few for few, _ in times])


def _by_tensors(side: Callable[..., None], rounds: int) -> str:
    """Whole fits of five steps. The first, small one only warms up."""
    torch.set_num_threads(1)
    world, work = abreast.world(), dataclasses.replace(works.ALONE["mlp"], steps=5)
    setting = sides.Setting(work, work.dataset(), rank=world.rank, size=world.size)

    def seconds(tensors: int) -> float:
        model = works.mlp(64, *[16] * (tensors // 2 - 1), 10)()
        gc.collect()
        world.barrier()
        began = time.perf_counter()
        side(model, setting)
        return time.perf_counter() - began

    seconds(100)
    times = zip(*([seconds(tensors) for tensors in TENSORS] for _ in range(rounds)), strict=True)
    return " and ".join(f"{ratio(list(many), list(few))} x" for few, many in pairwise(times))


def _with_workers(model: torch.nn.Module, setting: sides.Setting) -> None:
    trainer = abreast.Trainer(model, sides.adamw(model), works.loss_of, devices=["cpu"] * 2, progress=False)
    trainer.fit(setting.loader(), epochs=1)


def tensors(rounds: int) -> None:
    print(f"  parameter tensors, {' to '.join(f'{count:,}' for count in TENSORS)}")
    rounds, ours = min(rounds, 2), partial(sides.ours, progress=False)  # a round takes half a minute
    for name, side, count in ("plain loop", sides.plain, 1), ("1 process", ours, 1), ("2 processes", ours, 2):
        print(f"    {name:20}{abreast.launch(_by_tensors, side, rounds, devices=['cpu'] * count)[0]}", flush=True)
    print(f"    {'2, started by fit':20}{_by_tensors(_with_workers, rounds)}", flush=True)


def growth(rounds: int) -> None:
    print("\nTime for ten times the work")
    small = dataclasses.replace(works.ALONE["mlp"], steps=100)
    pairs = {
        "steps": (small, dataclasses.replace(small, steps=1000)),
        "samples per batch": (small, dataclasses.replace(small, batch=640)),
    }
    for name, pair in pairs.items():
        shown = [abreast.launch(_growth, pair, rounds, devices=["cpu"] * count)[0] for count in (1, 2)]
        print(f"  {name:22}{shown[0]} x on 1 process, {shown[1]} x on 2", flush=True)
    tensors(rounds)
    model, loader = torch.nn.Linear(1, 1), DataLoader(TensorDataset(torch.ones(10**7, 1)), 64, shuffle=True)
    began = time.perf_counter()
    abreast.Trainer(model, sides.adamw(model), lambda m, b: m(b[0]).mean(), devices=["cpu"], progress=False).fit(
        loader, steps=1
    )
    print(f"  The first step of an epoch of ten million samples ends after {time.perf_counter() - began:.2f} s")


def _gan(train: Callable[..., None], nets: torch.nn.ModuleDict, setting: sides.Setting) -> None:
    def fooling(nets: torch.nn.ModuleDict, batch: list[torch.Tensor]) -> torch.Tensor:
        return -nets["critic"](nets["generator"](batch[0][:, :64])).mean()

    def judging(nets: torch.nn.ModuleDict, batch: list[torch.Tensor]) -> torch.Tensor:
        return nets["critic"](nets["generator"](batch[0][:, :64]).detach()).mean() - nets["critic"](batch[0]).mean()

    optimizers = {name: sides.adamw(net, fused=True) for name, net in nets.items()}
    train(nets, optimizers, {"critic": judging, "generator": fooling}, setting.loader())


def _plain_gan(nets: torch.nn.ModuleDict, optimizers: Any, steps: Any, loader: Any) -> None:
    for batch in loader:
        for name, optimizer in optimizers.items():
            nets.zero_grad()
            steps[name](nets, batch).backward()
            optimizer.step()


def _our_gan(nets: torch.nn.ModuleDict, optimizers: Any, steps: Any, loader: Any) -> None:
    abreast.Trainer(nets, optimizers, steps, devices=["cpu"], progress=False).fit(loader, epochs=1)


def _with_mask(work: works.Work, mask: torch.Tensor) -> tuple[float, float]:
    """The seconds of a step after the first six, and those of the whole fit."""
    model, starts = work.model(), dict[int, float]()
    model.register_buffer("mask", mask)

    def step(model: torch.nn.Module, batch: Any) -> torch.Tensor:
        starts.setdefault(abreast.position().step, time.perf_counter())
        return works.loss_of(model, batch) * model.mask[0, 0]

    loader, began = sides.Setting(work, work.dataset()).loader(), time.perf_counter()
    abreast.Trainer(model, sides.adamw(model), step, devices=["cpu"], micro_batch_size=32, progress=False).fit(loader)
    return statistics.median(b - a for a, b in pairwise(list(starts.values())[6:])), time.perf_counter() - began


def waste(rounds: int) -> None:
    print("\nWork that is left out")
    torch.set_num_threads(1)
    work, masks = dataclasses.replace(works.PAIR["pair-wide"], batch=64), (torch.ones(4096, 4096), torch.ones(4, 4))
    large, tiny = zip(*([_with_mask(work, mask.tril()) for mask in masks] for _ in range(rounds)), strict=True)
    steps = ratio([step for step, _ in large], [step for step, _ in tiny])
    extra = statistics.median(a - b for (_, a), (_, b) in zip(large, tiny, strict=True))
    print(f"  With a 64 MB constant buffer, a step takes {steps} x the time, and a fit {extra:.2f} s more")
    nets = {"critic": works.mlp(784, 1024, 512, 1), "generator": works.mlp(64, 256, 784)}
    work = dataclasses.replace(
        work, model=lambda: torch.nn.ModuleDict({name: build() for name, build in nets.items()}), batch=128, steps=20
    )
    times = race(work, {"abreast": partial(_gan, _our_gan), "plain": partial(_gan, _plain_gan)}, rounds)
    print(f"  A GAN takes {ratio(times['abreast'], times['plain'])} x the time of a plain loop with fused optimizers")
