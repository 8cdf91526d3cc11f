"""Experiments, in one worker, on the batch at which the results diverged."""

from __future__ import annotations

import copy
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from abreast._torch import BatchNorm
from abreast.batchnorm import _Synced
from abreast.data.checks import is_open_loader
from abreast.data.feed import Feed
from abreast.data.fingerprint import digest_values
from abreast.data.pieces import Batch, Piece
from abreast.output import Position, as_output, here
from abreast.rng import seed_all
from abreast.verify.traces import BATCH, LOSS, Site, Trace, checksums, differs, first_difference, sketch
from abreast.verify.trial import Trial


class ProbeSpec(NamedTuple):
    step: int
    function: str
    processes: int
    tolerance: float
    about_loading: bool


class Mixture(NamedTuple):
    """The whole batch's loss and gradient, as nearly as they are a weighted sum of the pieces'."""

    needed: np.ndarray
    given: np.ndarray
    """The shares that the pieces need, and those that they get."""
    misfit: float


class Findings(NamedTuple):
    unrepeatable: Site | None = None
    """The first place that changes when the same piece is run again with the same seeds."""
    random: Site | None = None
    """The first that changes with other seeds."""
    batchnorms: frozenset[str] = frozenset()
    mixture: Mixture | None = None
    loading: str | None = None
    """The cause, where the batch itself differed."""


def run_probe(parts: dict[str, Any]) -> Findings:
    trial, probe = Trial(parts), parts["probe"]
    with closing(trial.engine) as engine:
        if probe.about_loading:
            return Findings(loading=_blame_loading(trial, probe.tolerance))
        batches = trial.batches()
        for batch in islice(batches, probe.step):
            trial.update(batch)
        batch = next(batches)
        first, again, reseeded = (_run(trial, probe, batch.pieces[0], seed)[0] for seed in (0, 0, 1))
        layers = engine.module.named_modules()
        findings = Findings(
            first_difference([first], [again], probe.tolerance),
            first_difference([first], [reseeded], probe.tolerance),
            frozenset(name for name, layer in layers if _uses_own_statistics(layer)),
        )
        return findings._replace(mixture=_mixture(trial, probe, batch)) if batch.count == 1 else findings


def _uses_own_statistics(layer: torch.nn.Module) -> bool:
    is_plain = isinstance(layer, BatchNorm) and not isinstance(layer, _Synced)
    return is_plain and (layer.training or layer.running_mean is None)


def _run(trial: Trial, probe: ProbeSpec, piece: Piece, seed: int) -> tuple[Trace, np.ndarray | None, float]:
    """The piece's trace, its loss and gradient as one vector, and its weight. The model stays as it is."""
    engine = trial.engine
    module = engine.module
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    module.zero_grad()
    seed_all(seed, device=engine.world.device)
    here.position = Position(engine.step, engine.epoch, True, piece.number, piece.offset, piece.size)
    try:
        result, trace = trial.call(probe.function, piece.load())
        output = as_output(result)
        if output is None or output.loss is None or not output.loss.requires_grad:
            return trace, None, 0.0
        output.loss.backward()
    finally:
        here.position = None
        for buffer, value in buffers:
            buffer.data = value
    trace[LOSS] = checksums(output.loss, piece.size)
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in module.parameters() if p.requires_grad]
    vector = np.concatenate([sketch(value) for value in (output.loss, *gradients)])
    weight = float(piece.size if output.weight is None else output.weight)
    return trace, vector if np.isfinite(vector).all() else None, weight


def _mixture(trial: Trial, probe: ProbeSpec, batch: Batch) -> Mixture | None:
    """A mean over samples or tokens is some weighted sum of its pieces. A loss that mixes samples is none."""
    _, whole, _ = _run(trial, probe, batch.pieces[0], 0)
    pieces = batch.recut(-(-batch.size // probe.processes)).pieces
    _, vectors, weights = zip(*(_run(trial, probe, piece, 0) for piece in pieces), strict=True)
    if whole is None or not whole.any() or not sum(weights):
        return None
    columns = np.stack([np.zeros_like(whole) if vector is None else vector for vector in vectors], 1)
    needed = np.linalg.lstsq(columns, whole, rcond=None)[0]
    misfit = np.linalg.norm(columns @ needed - whole) / (np.linalg.norm(whole[1:]) or abs(whole[0]))
    return Mixture(needed, np.array(weights) / sum(weights), float(misfit))


def _blame_loading(trial: Trial, tolerance: float) -> str:
    loader = trial.data
    if not is_open_loader(loader) or loader.batch_sampler is None:
        return "batches"

    def pieces(data: DataLoader[Any], start: int, stop: int, micro: int | None) -> list[list[Any]]:
        with closing(Feed(data, trial.engine.world, seed=0, training=True)) as feed:
            batches = islice(feed.batches(0, start=start, micro_batch_size=lambda: micro), stop - start)
            return [[piece.load() for piece in batch.pieces] for batch in batches]

    # A batch that depends on what its process loaded before. Each loader worker has its own past.
    in_turn = pieces(loader, 0, loader.num_workers + 1, None)
    (by_itself,) = pieces(loader, len(in_turn) - 1, len(in_turn), None)
    if differs([{BATCH: checksums(in_turn[-1], 0)}], [{BATCH: checksums(by_itself, 0)}], BATCH, tolerance):
        return "private generator"
    uncollated = copy.copy(loader)
    uncollated.collate_fn = _digests
    whole, singly = (pieces(uncollated, 0, trial.spec.steps, micro) for micro in (None, 1))
    same_samples = [batch[0] for batch in whole] == [[piece[0] for piece in batch] for batch in singly]
    return "collate" if same_samples else "augmentation"


def _digests(samples: Any) -> list[str]:
    return [digest_values(sample) for sample in samples]
