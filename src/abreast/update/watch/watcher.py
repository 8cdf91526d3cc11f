"""What the Engine calls: it observes the step while a batch runs as usual, and then compares the pieces."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from abreast import _torch, comm
from abreast.data.pieces import Batch, Piece, Rows
from abreast.output import BatchLoss, Output, Position, here
from abreast.tasks import Step
from abreast.update import checks
from abreast.update.runner import ModelRunner
from abreast.update.watch import carried, hooks, outside
from abreast.update.watch.averages import Averages
from abreast.update.watch.carried import Value
from abreast.update.watch.holdings import holdings
from abreast.update.watch.layers import CutLayers
from abreast.update.watch.losses import Loss, LossJudge
from abreast.update.watch.pointers import Pointers
from abreast.update.watch.randomness import Draws
from abreast.update.watch.samples import differ, is_readable
from abreast.update.watch.spot_checks import SpotChecks
from abreast.update.watch.terms import terms_of
from abreast.update.work import Work

BATCHES = 3
"""How many cut batches of each task are watched in full."""
MOST_PIECES = 8
"""How many of a rank's pieces are watched in each."""


@dataclass
class Report:
    """What one rank saw in one batch."""

    losses: dict[int, Loss] = field(default_factory=dict)
    """By piece."""
    hooks: hooks.Calls = field(default_factory=dict)
    carried: list[str] = field(default_factory=list)
    caches: dict[str, Value] = field(default_factory=dict)
    counters: list[str] = field(default_factory=list)
    pointers: list[str] = field(default_factory=list)
    layers: set[str] = field(default_factory=set)
    generators: list[str] = field(default_factory=list)
    draws: bool = False
    weights: list[dict[str, float]] = field(default_factory=list)
    """The norms of the trained weights that the step changed, after each call."""


class Watcher:
    def __init__(self, runner: ModelRunner) -> None:
        self._left = {task.name: BATCHES for task in runner.state.tasks}
        self._spot_checks: dict[tuple[str, int], SpotChecks] = defaultdict(SpotChecks)
        self._faulty: set[tuple[str, int]] = set()
        self.averages = Averages(runner)
        self._runner, self._state, self._world = runner, runner.state, runner.world
        self._threads = comm.shares_process(runner.world)
        self._reads = runner.world.device.type != "xla"  # there, each read would cut the graph and compile it anew
        self._judges: dict[tuple[str, int], LossJudge] = {}
        self._carried = carried.CarriedState(own_loop=runner.state in outside.own_loops)
        self._counters = carried.Counters(runner.state.module)
        self._draws: Draws | None = None
        config = runner.state.config
        self._cut_by_count = config.micro_batch_size in (None, "auto") and runner.mesh.data.size > 1
        self._layers: CutLayers | None = None
        self._pointers = Pointers(runner.state.module, config)
        self._loses_numbers = runner.world.size > 1 or config.run_dir is not None
        self._has_gathered = False
        self._warned: set[tuple[str, str]] = set()

    def watching(self, work: Work) -> AbstractContextManager[None]:
        """Around the pieces of a cut batch, on all ranks. It warns of what makes their result depend on the cut."""
        if work.task.name in self._left:
            return self._watching_all(work)
        spot = self._spot_checks[work.task.name, work.turn]
        return self._watching_loss(work, spot) if self._reads and spot.is_due() else nullcontext()

    @contextmanager
    def _watching_loss(self, work: Work, spot: SpotChecks) -> Iterator[None]:
        step, batch, group = work.function, work.batch, self._runner.mesh.data
        losses, unseen = dict[int, Loss](), _chosen(batch.pieces)

        def watched(model: Any, data: Any) -> Any:
            position, result = here.position, step(model, data)
            if position is not None and not position.filler and position.piece in unseen and work.batch is batch:
                unseen.remove(position.piece)
                losses.update(self._read_loss(result, position, data))
            return result

        work.function = watched
        try:
            yield
        finally:
            work.function = step
        fault = _fault(LossJudge(), group.all_gather_object(losses) if group.size > 1 else [losses], batch)
        fault = group.broadcast_object(fault) if group.size > 1 else fault  # it decides when the ranks exchange again
        is_confirmed = spot.confirms(fault[0] if fault else None)
        if fault and is_confirmed and self._world.is_main and (work.task.name, work.turn) not in self._faulty:
            self._warn_of_loss(work, fault, f" The first batches did not show this, but step {work.step + 1} does.")

    @contextmanager
    def _watching_all(self, work: Work) -> Iterator[None]:
        name, step, batch = work.task.name, work.function, work.batch
        report, seen, chosen = Report(), set[int](), _chosen(batch.pieces)
        # Only after the first batch is it known whether the step compiles.
        called = self.averages.watched(step, name) if self._left[name] < BATCHES else None
        ids = set(map(id, work.parameters))
        trained = {key: p for key, p in self._state.named_parameters().items() if id(p) in ids and p.requires_grad}

        def watched(model: Any, data: Any) -> Any:
            position = here.position
            # A pass may be repeated, and with smaller pieces if memory ran out.
            if position is None or position.filler or position.piece in seen or work.batch is not batch:
                return step(model, data)
            if position.piece not in chosen:
                return step(model, data)
            seen.add(position.piece)
            # A cache is filled by the first piece, which may be this rank's only one in its batch.
            second = len(seen) == 2 or (len(chosen) == 1 and self._left[name] == BATCHES - 1)
            looks = second and self._reads and not self._threads
            modules = outside.OutsideModules(self._state, self._world, alone_too=True) if looks else None
            result = self._call(step, model, data, position, trained if len(seen) <= 2 else {}, report, called)
            if modules and (changed := list(modules.changed())):
                self._warn(
                    "outside",
                    f"The step changes {changed[0]}, which is not part of the model. The batch is cut, so that happens "
                    f"once for each piece. {outside.REMEDY}",
                )
            return result

        if self._cut_by_count and self._layers is None:  # not earlier, since training sets the layers' modes
            compiles, warned = self._state.config.compile_options is not None, checks.shares_generator(self._world)
            self._layers = CutLayers(self._state.module, self._world.device, compiles, warned)
        work.function = watched
        try:
            with (
                hooks.observing(trained if self._reads else {}) as report.hooks,
                self._pointers.batch(batch.size),
                self._carried.batch((name, work.turn), lambda: self._holdings(step)),
            ):
                yield
        finally:
            work.function = step
        self._judge(work, report)
        self._left[name] -= bool(name) or work.turn == 0
        if not self._left[name]:
            del self._left[name]

    def _call(
        self,
        step: Step,
        model: Any,
        data: Any,
        position: Position,
        trained: dict[str, Tensor],
        report: Report,
        called: Step | None,
    ) -> Any:
        """One call of the step, or of `called`, which wraps it."""
        before, norms, losses = self._holdings(step), self._norms(trained), list[Tensor]()
        everything = holdings({"model": self._state.module, "step": step}) if self._threads else before
        self._draws = self._draws or Draws(self._world.device, self._draws_matter())
        with (
            self._draws.call(everything),
            self._counters.call(position, before),
            self._carried.call(position.piece, before, lambda: self._holdings(step), losses),
            self._layers.call() if self._layers else nullcontext(),
        ):
            result = (called or step)(model, data)
            loss = result.loss if isinstance(result, Output) else result
            losses += [loss] if _has_graph(loss) else []
        if isinstance(loss, BatchLoss) and self._loses_numbers:
            self._pointers.note()
        if self._layers and loss is not None and not isinstance(loss, BatchLoss):
            self._layers.assume_all_used()
        if trained:
            report.weights.append({key: norm for key, norm in self._norms(trained).items() if norm != norms.get(key)})
        self._has_gathered |= self._gathers()
        report.losses |= self._read_loss(result, position, data)
        return result

    def _read_loss(self, result: Any, position: Position, data: Any) -> dict[int, Loss]:
        """The piece's loss by its number, if it has one that can be judged."""
        loss, given = (result.loss, result.weight) if isinstance(result, Output) else (result, None)
        if _has_graph(loss) and self._reads and not self._gathers():
            # The Engine explains a weight that is no number, and a graph that the step has already run backward.
            with suppress(RuntimeError, TypeError, ValueError):
                weight = float(
                    position.size if given is None else given.detach() if isinstance(given, Tensor) else given
                )
                if weight > 0:
                    terms = terms_of(loss, position.size, data)
                    return {position.piece: Loss(position.size, weight, given is not None, terms)}
        return {}

    def _holdings(self, step: Step) -> dict[str, Any]:
        # Threads share the step's variables, so each would see the others' writes.
        found = holdings({"model": self._state.module, **({} if self._threads else {"step": step})})
        return found | {f"model.{path}": tensor for path, tensor in self._runner.buffers.caches().items()}

    def _gathers(self) -> bool:
        """Whether the step has called a collective of its own, and so may have normalised over all ranks."""
        tape = self._world.member.tape
        return tape is not None and tape.used and not checks.has_sync_batchnorm(self._state.module)

    def _remedy_of_fixed_pieces(self) -> str:
        """Pieces of a fixed size take several rounds on few processes, which some steps cannot have."""
        remedy = "Set micro_batch_size to a number"
        if checks.has_sync_batchnorm(self._state.module):
            return f"{remedy}, and use plain BatchNorm, since sync_batchnorm sees only one round of pieces"
        if self._has_gathered:
            return f"{remedy}, and use abreast.BatchLoss, since the step's gather sees only one round of pieces"
        return remedy

    def _draws_matter(self) -> bool:
        """Whether draws from the global generators would make the result depend on the process count."""
        if not self._cut_by_count or self._threads:
            return False
        # Some transformers draw a number for each layer even when they never drop one.
        return not any(vars(layer).get("layerdrop") == 0 for layer in self._state.module.modules())

    @torch.no_grad()
    def _norms(self, trained: dict[str, Tensor]) -> dict[str, float]:
        """A write through `.data` leaves no other trace."""
        if not (trained and self._reads and self._runner.strategy.replicated):
            return {}
        tables = (nn.Embedding, nn.EmbeddingBag)  # with max_norm, these rewrite a row as the plain loop would
        own = {id(m.weight) for m in self._state.module.modules() if isinstance(m, tables) and m.max_norm is not None}
        named = {key: p for key, p in trained.items() if is_readable(p) and id(p) not in own}
        norms = _torch.foreach_norm(list(named.values())) if named else []
        return dict(zip(named, self._runner.runtime.read(list(norms)), strict=True))

    def _judge(self, work: Work, report: Report) -> None:
        group, batch = self._runner.mesh.data, work.batch
        report.carried, report.caches = self._carried.carried, self._carried.caches
        report.counters = self._counters.found()
        report.pointers, report.layers = self._pointers.found, self._layers.used if self._layers else set()
        if self._draws:
            report.generators, report.draws = self._draws.private, self._draws.used_global
        reports: Sequence[Report] = group.all_gather_object(report) if group.size > 1 and self._reads else [report]
        if not self._world.is_main:
            return
        draws, remedy = any(each.draws for each in reports), self._remedy_of_fixed_pieces()
        layer = self._layers.fault([each.layers for each in reports], draws, remedy) if self._layers else None
        self._warn("layer", layer)
        judge = self._judges.setdefault((work.task.name, work.turn), LossJudge())
        if fault := _fault(judge, [each.losses for each in reports], batch):
            self._warn_of_loss(work, fault)
        self._warn("hook", hooks.fault([each.hooks for each in reports], batch.count > group.size))
        names = [name for each in reports for name in each.carried]
        self._warn("state", carried.fault(names, [each.caches for each in reports]))
        if counters := [name for each in reports for name in each.counters]:
            self._warn(
                "counter",
                f"Every call of the step moves {min(counters)} on. The batch is cut, so that happens once for each "
                "piece, and the number is not saved. Compute it from `abreast.position().step`.",
            )
        if pointers := {name for each in reports for name in each.pointers} - set(counters):
            self._warn(
                "pointer",
                f"The function of the BatchLoss moves {min(pointers)} on. A plain number is not saved in a "
                "checkpoint, so a resumed run starts from the old one. Keep it in a buffer, or give `stateful=` an "
                "object whose state_dict and load_state_dict read and set it, and any other plain attribute that "
                "changes with it.",
            )
        if generators := [name for each in reports for name in each.generators]:
            self._warn(
                "generator",
                f"The step draws from its own generator, {min(generators)}, which is neither seeded for each piece nor "
                "saved, so the result depends on the process count and on interruptions. Draw from the global "
                "generators, or seed it in the step from `position().step` and `position().piece`.",
            )
        if draws and not (layer and checks.has_dropout(self._state.module)):
            self._warn(
                "draws",
                "The step draws random numbers, and batches are cut into one piece per process, so the result depends "
                f"on the process count. {remedy}.",
            )
        if written := self._written(reports):
            self._warn(
                "weights",
                f"The step writes to the trained weight {written!r}. The batch is cut, so that happens once for each "
                "piece, and each process keeps its own result. Write to it in a callback's on_step_end.",
            )

    def _warn_of_loss(self, work: Work, fault: tuple[str, str], when: str = "") -> None:
        subject = f"The loss of {work.task.name!r}" if work.task.name else "The step's loss"
        self._faulty.add((work.task.name, work.turn))
        self.averages.explained.append(work.task.step)
        self._warn(fault[0], f"{subject} {fault[1]}{when}", work.task.name)

    def _written(self, reports: Sequence[Report]) -> str | None:
        """A weight that the pieces left with different values. One that each only clamps ends as in the plain loop."""
        named, half = self._state.named_parameters(), self._runner.formats.working
        for key in dict.fromkeys(key for each in reports for call in each.weights for key in call):
            if named[key].grad is None:  # a momentum encoder, say, for which the buffers' watch has a better remedy
                continue
            tolerance = 8 * torch.finfo(half or named[key].dtype).eps
            if differ(([call[key]] for each in reports for call in each.weights if key in call), tolerance):
                return key
        return None

    def has_warned(self, kind: str) -> bool:
        return (kind, "") in self._warned

    def _warn(self, kind: str, text: str | None, task: str = "") -> None:
        if text is not None and (kind, task) not in self._warned:
            self._warned.add((kind, task))
            self._world.warn(text)


def _has_graph(loss: Any) -> TypeGuard[Tensor]:
    return isinstance(loss, Tensor) and loss.numel() == 1 and loss.grad_fn is not None


def _fault(judge: LossJudge, ranks: Sequence[dict[int, Loss]], batch: Batch) -> tuple[str, str] | None:
    if batch.warn_of_means:  # a Zip that is cut unevenly has its own warning, with the same remedy
        return None
    pieces = sorted((each for losses in ranks for each in losses.items()), key=lambda each: each[0])
    return judge.fault([loss for _, loss in pieces], batch.size)


def _chosen(pieces: Sequence[Piece]) -> set[int]:
    """The numbers of the pieces to watch. Of those cut by length the first may all be alike, which hides a fault."""
    real = [piece for piece in pieces if not piece.filler]
    if len(real) > MOST_PIECES and isinstance(real[0].place, Rows):
        real[2:] = sorted(real[2:], key=lambda piece: piece.size)
        real = [*real[: MOST_PIECES // 2], *real[-MOST_PIECES // 2 :]]
    return {piece.number for piece in real[:MOST_PIECES]}
