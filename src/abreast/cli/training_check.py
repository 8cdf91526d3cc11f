"""`abreast doctor --train`: trains a small model in each way that fits the devices, beside a plain loop."""

from __future__ import annotations

import math
import shutil
import tempfile
import time
import traceback
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from abreast.errors import CollectiveError
from abreast.launcher import Devices, Plan, launch, world
from abreast.strategies import FSDP
from abreast.trainer import Trainer

SAMPLES, BATCH_SIZE, MICRO_BATCH_SIZE = 73, 24, 7
"""The pieces are unequal, and the last batch has one sample, which leaves all other ranks idle."""
STOP_AT, STEPS = 2, 8
LIMITS = {
    "fp64": 1e-9,
    "fp32": 1e-4,
    "fp16": 5e-3,
    "fp16-master": 5e-3,
    "O3": 2e-2,
    "bf16": 3e-2,
    "bf16-master": 3e-2,
    "bf16-true": 1e-1,
}
"""The largest error that rounding explains. The other precisions are other names for these."""


class Case(NamedTuple):
    strategy: str
    precision: str
    execution: str = "eager"
    shrinks: bool = False
    """Whether the run resumes on one device."""


class Outcome(NamedTuple):
    ranks: int
    seconds: float
    error: float = math.nan
    """The distance from the plain loop's weights, over the distance that the plain loop moved them."""
    failure: str = ""


def check_training(plan: Plan, devices: Devices, strategy: str, timeout: float) -> bool:
    """Prints the table on rank 0, and returns whether every row passed."""
    rows: list[tuple[Case, Outcome]] = []
    show = print if plan.is_main else lambda *_, **__: None
    show("", _line(*_COLUMNS), _line(*("-" * width for width in _COLUMNS.values())), sep="\n", flush=True)
    for case, outcome in _outcomes(plan, devices, strategy, timeout):
        rows.append((case, outcome))
        ranks = f"{outcome.ranks}, then 1" if case.shrinks else str(outcome.ranks or "")
        error = "" if outcome.failure else f"{outcome.error:.1e}"
        limit, result = f"{LIMITS[case.precision]:.0e}", "ok" if _passed(case, outcome) else "FAILED"
        cells = case.strategy, case.precision, case.execution, ranks, error, limit, f"{outcome.seconds:.1f}", result
        show(_line(*cells), flush=True)
    passed = sum(_passed(*row) for row in rows)
    show(
        f"\n{passed} of {len(rows)} passed on {plan.device_kind}. Each run stopped after step {STOP_AT} and "
        "resumed from its checkpoint. The error is the distance from the weights of a plain float64 loop on the CPU, "
        "over the distance that this loop moved them."
    )
    failures: dict[str, str] = {}  # the first traceback of each message
    for case, outcome in rows:
        if outcome.failure:
            text = f"\n{case.strategy}, {case.precision}, {case.execution}:\n```\n{outcome.failure}\n```"
            failures.setdefault(outcome.failure.splitlines()[-1], text)
    show(*failures.values(), sep="\n", end="\n" if failures else "")
    return passed == len(rows)


_COLUMNS = {
    "strategy": 9,
    "precision": 11,
    "execution": 10,
    "ranks": 9,
    "error": 7,
    "limit": 5,
    "seconds": 7,
    "result": 6,
}


def _line(*cells: str) -> str:
    return "| " + " | ".join(map(str.ljust, cells, _COLUMNS.values())) + " |"


def _passed(case: Case, outcome: Outcome) -> bool:
    return outcome.error <= LIMITS[case.precision]


# Which cases fit


def _strategies(plan: Plan) -> list[str]:
    if plan.device_kind == "xla":
        # A process that has used a core itself cannot switch to SPMD.
        return ["xla", "xla-spmd"] if plan.starts and not plan.cluster else ["xla"]
    if plan.cluster and plan.cluster.launcher == "horovodrun":
        return ["horovod"]
    names = ["ddp"]
    shares_a_card = plan.device_kind != "cpu" and len(set(plan.devices)) < len(plan.devices)
    if plan.device_kind != "mps" and not shares_a_card:
        names += ["torch-ddp", "fsdp"]
    if plan.starts:
        names += ["ddp2"] if plan.cluster else ["dp", "ddp2"]
    if plan.size > 1 and find_spec("horovod") and not shares_a_card:
        names.append("horovod")
    return names


def _cases(plan: Plan, strategy: str) -> list[Case]:
    lacking = {"mps": ["fp64"], "xla": ["fp64"]}.get(plan.device_kind, [])
    if strategy == "torch-ddp":
        lacking += ["fp16-master", "bf16-master"]
    if plan.device_kind == "cuda" and not torch.cuda.is_bf16_supported():
        lacking += ["bf16", "bf16-master", "bf16-true"]
    cases = [Case(strategy, precision) for precision in LIMITS if precision not in lacking]
    if strategy == "ddp":
        cases += [Case(strategy, "fp32", "no-read"), Case(strategy, "fp16", "no-read")]
    return cases


def _outcomes(plan: Plan, devices: Devices, strategy: str, timeout: float) -> Iterator[tuple[Case, Outcome]]:
    """The cases of one strategy share their ranks, since starting those takes longer than training."""
    strategies = _strategies(plan) if strategy == "auto" else [strategy]
    launches = [(_cases(plan, name), devices) for name in strategies]
    one = [str(plan.devices[0])]
    if "ddp" in strategies and plan.device_kind == "cuda" and not plan.cluster:
        launches.append(([Case("ddp", "fp32", "cuda-graph"), Case("ddp", "fp16", "cuda-graph")], one))
    for cases, where in launches:
        began = time.perf_counter()
        try:
            by_rank = launch(
                _run_cases, cases, where, timeout, devices=where, strategy=cases[0].strategy, timeout=timeout
            )
        except Exception as error:
            seconds = (time.perf_counter() - began) / len(cases)
            by_rank = [[Outcome(0, seconds, failure=f"{type(error).__name__}: {error}")] * len(cases)]
        for case, outcomes in zip(cases, zip(*by_rank, strict=True), strict=True):
            yield case, max(outcomes, key=_badness)
    if "ddp" in strategies and plan.starts and not plan.cluster:  # here the Trainer starts the workers itself
        case = Case("ddp", "fp32", shrinks=True)
        with tempfile.TemporaryDirectory(prefix="abreast-doctor-") as folder:
            yield case, _run_case(case, Path(folder), plan.size, timeout, first=devices, then=one)


def _badness(outcome: Outcome) -> tuple[bool, bool, float]:
    """One rank's exception explains the broken collectives of the others."""
    cause = bool(outcome.failure) and CollectiveError.__name__ not in outcome.failure
    return cause, bool(outcome.failure), math.inf if math.isnan(outcome.error) else outcome.error


# On each rank


def _run_cases(cases: list[Case], devices: Devices, timeout: float) -> list[Outcome]:
    here = world()
    # Several nodes need a folder that they share, and a job's working directory usually is one.
    parent = None if here.local_size == here.size else "."
    folder = Path(here.on_main(tempfile.mkdtemp, prefix="abreast-doctor-", dir=parent))
    try:
        return [
            _run_case(case, folder / str(number), here.size, timeout, first=devices, then=devices)
            for number, case in enumerate(cases)
        ]
    finally:
        if here.is_main:
            shutil.rmtree(folder, ignore_errors=True)


def _run_case(case: Case, run_dir: Path, ranks: int, timeout: float, first: Devices, then: Devices) -> Outcome:
    began, graphs = time.perf_counter(), case.execution == "cuda-graph"
    steps = 3 * STEPS if graphs else STEPS  # a graph is captured only after a few batches of its shape
    try:
        for devices, stop in ((first, STOP_AT), (then, steps)):
            model, optimizers, scheduler = _build(torch.float32)
            Trainer(
                model,
                optimizers,
                _step,
                devices=devices,
                strategy=FSDP(modules=nn.Linear) if case.strategy == "fsdp" else case.strategy,
                precision=case.precision,
                execution=case.execution,  # type: ignore[arg-type]
                micro_batch_size=None if graphs else MICRO_BATCH_SIZE,
                scheduler={"body": scheduler},
                clip=CLIP,
                seed=0,
                run_dir=run_dir,
                progress=False,
                timeout=timeout,
            ).fit(_data(torch.float32), steps=stop, resume=True)
        start, expected = _flat(_build(torch.float64)[0]), _flat(_plain_loop(steps))
        error = float((_flat(model) - expected).norm() / (expected - start).norm())
    except Exception:
        return Outcome(ranks, time.perf_counter() - began, failure=traceback.format_exc(limit=-6).rstrip())
    return Outcome(ranks, time.perf_counter() - began, error)


# The model, and the plain loop

CLIP = 0.1
LOSS_FACTOR = 1 / 8
"""Keeps the gradients in fp16's range at the first loss scale, so that no step is skipped."""


def _data(dtype: torch.dtype) -> DataLoader[Any]:
    x = torch.randn(SAMPLES, 16, generator=torch.Generator().manual_seed(1), dtype=torch.float32, device="cpu")
    return DataLoader(TensorDataset(x.to(dtype), x[:, :4].argmax(1)), BATCH_SIZE)


def _build(dtype: torch.dtype) -> tuple[nn.Module, dict[str, Any], Any]:
    """SGD shows a gradient of the wrong size, which Adam would hide, and Adam has more state to save."""
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 4))
    generator = torch.Generator().manual_seed(0)  # ranks may be threads, which share the global one
    for parameter in model.parameters():
        values = torch.randn(parameter.shape, generator=generator, dtype=torch.float32, device="cpu")
        parameter.data = (values / 8).bfloat16().to(dtype)  # the same start in every precision
    optimizers = {
        "body": torch.optim.SGD(model[:4].parameters(), lr=1.0, momentum=0.9),
        "head": torch.optim.AdamW(model[4].parameters(), lr=0.03, betas=(0.9, 0.9), eps=1e-2),
    }
    return model, optimizers, torch.optim.lr_scheduler.ExponentialLR(optimizers["body"], 0.9)


def _step(model: nn.Module, batch: list[Tensor]) -> Tensor:
    logits = model(batch[0])
    return F.cross_entropy(logits if logits.dtype is torch.float64 else logits.float(), batch[1]) * LOSS_FACTOR


def _plain_loop(steps: int) -> nn.Module:
    model, optimizers, scheduler = _build(torch.float64)
    for batch in ([*_data(torch.float64)] * steps)[:steps]:
        model.zero_grad()
        _step(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        for optimizer in optimizers.values():
            optimizer.step()
        scheduler.step()
    return model


def _flat(model: nn.Module) -> Tensor:
    return torch.cat([parameter.detach().cpu().double().flatten() for parameter in model.parameters()])
