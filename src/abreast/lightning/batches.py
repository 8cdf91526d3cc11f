"""Collecting a batch's records from all ranks, probing the step, and making the joined effects."""

from __future__ import annotations

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from abreast import World
from abreast.errors import SetupError
from abreast.lightning.attributes import same
from abreast.lightning.joining import Joined, Slot, Unjoinable, Verdicts, concatenated, judge
from abreast.lightning.recording import Effect, Record, replacing
from abreast.lightning.trees import cloned, for_sending, received, take_rows

LEAST_PROBES, MOST_PROBES = 3, 24
"""For each value, in a call of the Trainer. A wrong rule may fit one batch by chance, or fit only the first."""
PROBED_PIECES = 3
"""How many of its pieces of a batch a rank keeps for them."""
MOST_BYTES = 256 << 20
"""A training step may write to buffers and frozen weights. It is not probed if they are too large to set aside."""
KEPT = ("set", "append", "helper")
PER_SAMPLE = "Keep a value for each sample and reduce those at the epoch's end, or use a torchmetrics metric"


class Where(NamedTuple):
    stage: str
    """ "train", "validation", "test" or "predict"."""
    loader: int | None
    """The index among several loaders."""
    batch: int


Sample = tuple[Any, int]
"""A piece's data, with its number of samples."""
RunPiece = Callable[[Where, Any, list[int]], Record]


class Batches:
    """One rank's records of the present batch."""

    def __init__(self, module: nn.Module, world: World, run_piece: RunPiece, tolerance: float | None) -> None:
        """With no `tolerance` the step is never probed."""
        self._module, self._world, self._run_piece, self._tolerance = module, world, run_piece, tolerance
        self.where: Where | None = None
        self._runs: dict[int, list[Record]] = defaultdict(list)
        """By the piece's number. A piece runs again under SAM, L-BFGS or a BatchLoss, or when memory ran out."""
        self._samples: list[Sample] = []
        self._verdicts: dict[tuple[str, int | None], Verdicts] = defaultdict(dict)
        self._probes: dict[tuple[str, int | None], Counter[Slot]] = defaultdict(Counter)

    def add(self, number: int, record: Record, data: Any) -> None:
        self._runs[number].append(record)
        self._samples = [*self._samples, (data, len(record.rows))][:PROBED_PIECES]

    def discard(self) -> None:
        self.where, self._runs, self._samples = None, defaultdict(list), []

    def finish(self, runs: slice = slice(-1, None)) -> list[dict[Effect, list[Any]]]:
        """The whole batch's effects, for each of these `runs` of its pieces. All ranks call it."""
        where, samples, own = self.where, self._samples, {number: each[runs] for number, each in self._runs.items()}
        self.discard()
        if where is None:
            return []
        by_piece: dict[int, list[Record]] = {}
        for ranks in self._gather(own):
            by_piece = ranks | by_piece  # under tensor parallelism several ranks have the same piece
        passes = zip(*(by_piece[number] for number in sorted(by_piece)), strict=False)
        return [self._join(where, list(records), samples) for records in passes]

    def _gather(self, value: Any) -> list[Any]:
        world = self._world
        if world.size == 1:
            return [value]
        value = value if world.device.type == "cpu" else for_sending(value)
        # Inside a step, a gather leaves out the ranks that are running a filler. A broadcast does not.
        found = dict(world.all_gather_object((world.rank, value)))
        values = [found[rank] if rank in found else world.broadcast_object(value, rank) for rank in range(world.size)]
        return values if world.device.type == "cpu" else received(values, world.device)

    def _join(self, where: Where, records: list[Record], samples: list[Sample]) -> dict[Effect, list[Any]]:
        verdicts, probes = self._verdicts[where[:2]], self._probes[where[:2]]
        joined, probed = Joined(records, verdicts), False
        for turn in range(min(PROBED_PIECES, -(-len(records) // self._world.size))):
            wanted = {slot for slot in joined.open if probes[slot] < MOST_PROBES}
            wanted |= {slot for slot in joined.slots if probes[slot] < LEAST_PROBES and not turn}
            if self._tolerance is None or not wanted:
                break
            probes.update(wanted)
            chosen = samples[turn : turn + 1]
            if max(len(record.rows) for record in records) == 1:  # one sample cannot tell a mean from an extreme
                with suppress(Unjoinable):
                    others = [data for ranks in self._gather(samples) for data, _ in ranks][turn : turn + 2]
                    chosen = [(concatenated(others), len(others))] if others else chosen
            own = self._probe(where, *chosen[0], self._tolerance) if chosen else None
            for found in (each for each in self._gather(own) if each is not None):
                probed = True
                for slot, wrong in found.items():
                    verdicts[slot] = verdicts.get(slot, set()) | wrong
            joined = Joined(records, verdicts)
        # A count that was 0 in this probe may well show its rule in the next.
        guessed = {effect for slot, effect in joined.guessed.items() if not (probed and slot in joined.open)}
        self._report(joined, guessed, f"{'training' if where.stage == 'train' else where.stage}_step")
        return joined.effects

    def _probe(self, where: Where, data: Any, size: int, tolerance: float) -> Verdicts | None:
        # A piece of one or two samples is too small for unequal parts, so its last sample is taken twice.
        rows = list(range(size)) if size > 2 else [*range(size), size - 1]
        cut, everything = max(1, len(rows) // 3), list(range(len(rows)))
        for with_gradients in (False, True) if where.stage == "train" else (False,):
            # The step has run on the real piece, so an error here only shows that these made-up ones will not do.
            with suppress(Exception), _leaving_no_trace(self._module, self._world.device, where.stage) as restore:
                records = []
                for places in (everything, everything, everything[:cut], everything[cut:]):
                    with torch.set_grad_enabled(with_gradients):
                        records.append(self._run_piece(where, take_rows(data, size, [rows[k] for k in places]), places))
                    restore()
                return judge(records[0], records[1], records[2:], tolerance)
        return None

    def _report(self, joined: Joined, guessed: Container[Effect], step: str) -> None:
        for effect, values in joined.effects.items():
            name = _describe(effect)
            if len(values) > 1 and effect.kind not in ("metric", "helper", "append"):
                raise SetupError(
                    f"The batch is cut into pieces, and their values for {name} in {step} cannot be joined, since they "
                    "differ in shape or structure. Give them the samples on their first axis, and one padded length."
                )
            if len(values) > 1 and effect.kind == "append":
                self._world.warn(
                    f"The batch is cut into pieces, and what {step} appends to {name} differs in shape or kind between "
                    "them. So the list gets an entry for each piece, in order, and not one for each batch. Keep "
                    "tensors that have the samples on their first axis and one padded length, or a list of samples."
                )
            if effect in joined.inexact and effect.kind in KEPT:
                raise SetupError(
                    f"The batch is cut into pieces, and what {step} puts in {name} is not a mean, a sum, an extreme or "
                    f"a row for each sample, so the pieces' values do not give the batch's. {PER_SAMPLE}."
                )
            if effect in joined.inexact:
                self._world.warn(
                    f"The batch is cut into pieces, and {name} in {step} is not a mean, a sum or an extreme over its "
                    "samples, so it differs from the whole batch's value. If it is a mean over something else, such "
                    "as target tokens, give self.log their number as batch_size. Otherwise use a torchmetrics metric."
                )
            elif effect in guessed and effect.kind in KEPT:
                self._world.warn(
                    f"The batch is cut into pieces, and {step} does not show how to join what it puts in {name}. A "
                    "number on which the pieces agree is kept, even if it is a count. Any other is taken for a mean "
                    f"over the samples, or if it is an integer for a count. {PER_SAMPLE}."
                )


def _describe(effect: Effect) -> str:
    if effect.kind == "log":
        return f"self.log({effect.target.name!r})"
    if effect.kind in ("metric", "helper"):
        return f"the input of self.{effect.target[0]}"
    if effect.kind in ("argument", "logger"):
        return f"the {effect.target}"
    owner, name, *keys = effect.target
    return ".".join(filter(None, ("self", owner, name))) + "".join(f"[{key!r}]" for key in keys)


@contextmanager
def _leaving_no_trace(module: nn.Module, device: torch.device, stage: str) -> Iterator[Callable[[], None]]:
    """Inside, dropout is off and BatchNorm uses its statistics. Yields a function that restores the buffers."""
    training = stage == "train"
    frozen = [each for each in module.parameters() if not each.requires_grad] if training else []
    if training and sum(each.nbytes for each in (*frozen, *module.buffers())) > MOST_BYTES:
        raise MemoryError
    buffers = [(layer, name, each) for layer in module.modules() for name, each in layer.named_buffers(recurse=False)]
    # A buffer that is not saved may be a cache, whose size is recorded elsewhere.
    saved = {id(each) for each in module.state_dict(keep_vars=True).values()}
    copies: list[tuple[Tensor, Tensor]] = [(each, cloned(each)) for each in (*frozen, *(each for *_, each in buffers))]

    @torch.no_grad()
    def restore() -> None:
        for layer, name, buffer in buffers:
            if (now := getattr(layer, name)) is not buffer and (id(buffer) in saved or now.shape == buffer.shape):
                setattr(layer, name, buffer)
        for live, before in copies:
            if not same(live.detach(), before):
                live.copy_(before)

    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(restore)
        for layer in module.modules():
            if type(layer).__module__.startswith("torch.nn.") or not any(layer.children()):
                stack.enter_context(replacing(layer, {"training": False} if layer is not module else {}))
        yield restore
