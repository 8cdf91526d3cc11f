"""What a loss of the whole batch costs, beside plain gradient accumulation."""

import dataclasses
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import abreast
from benchmarks.speed import sides, works
from benchmarks.speed.race import race, ratio

PIECE = 8
WORK = works.Work("3M-parameter transformer", works.Transformer, works.tokens(32, 256), 64, 4)


def _embed(model: nn.Module, words: Tensor) -> Tensor:
    return F.normalize(model(words).mean(2))


def _contrast(a: Tensor, b: Tensor) -> Tensor:
    return F.cross_entropy(10 * a @ b.T, torch.arange(len(a)))


def _step(loss: Callable, model: nn.Module, batch: list[Tensor]) -> object:
    return loss(_embed(model, batch[0]), F.one_hot(batch[1][:, 0], 256).float())


def _accumulate(model: nn.Module, setting: sides.Setting, size: int = PIECE) -> None:
    optimizer = sides.adamw(model, fused=True)
    for x, y in setting.loader():
        optimizer.zero_grad()
        for piece in zip(x.split(size), y.split(size), strict=True):
            (_step(_contrast, model, piece) * len(piece[0]) / len(x)).backward()
        optimizer.step()


def _ours(model: nn.Module, setting: sides.Setting, size: int = PIECE) -> None:
    step = partial(_step, partial(abreast.BatchLoss, _contrast))
    trainer = abreast.Trainer(model, sides.adamw(model), step, devices=["cpu"], micro_batch_size=size, progress=False)
    trainer.fit(setting.loader())


def _activations(side: Callable[..., None]) -> float:
    """The most that autograd holds at once for backward passes, without the weights, in MB."""
    work = dataclasses.replace(WORK, steps=1)
    model, held = work.model(), [0, 0]
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}

    class Saved:
        def __init__(self, tensor: Tensor) -> None:
            self.tensor = tensor.detach()
            self.bytes = 0 if tensor.untyped_storage().data_ptr() in weights else tensor.nbytes
            held[:] = held[0] + self.bytes, max(held[1], held[0] + self.bytes)

        def __del__(self) -> None:
            held[0] -= self.bytes

    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
        side(model, sides.Setting(work, work.dataset()))
    return held[1] / 1e6


def batch_loss(rounds: int) -> None:
    print(f"\nA contrastive loss on the {WORK.title}, batch {WORK.batch}: time against plain accumulation")
    for size in (PIECE, WORK.batch):
        both = {"plain": partial(_accumulate, size=size), "BatchLoss": partial(_ours, size=size)}
        times, (theirs, ours) = race(WORK, both, rounds), map(_activations, both.values())
        shown = ratio(times["BatchLoss"], times["plain"])
        print(f"  pieces of {size:<4}{shown} x the time; activations {ours:.0f} MB, plain {theirs:.0f} MB", flush=True)
