"""Collecting a batch's records from all ranks, probing the step, and making the joined effects."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

from abreast import World
from abreast.errors import SetupError
from abreast.lightning.attributes import layers_in, lightning_modules
from abreast.lightning.joining import KEPT, RANDOM, REPORTED, TELLING, Joined, Slot, Unjoinable, Verdicts, concatenated
from abreast.lightning.probes import Probe
from abreast.lightning.recording import LOSS, NO_LOSS, SCHEDULE, UNCUT, Effect, Record, Schedule
from abreast.lightning.trees import fields, for_sending, received

LEAST_PROBES, MOST_PROBES = 3, 48
"""For each value, in a call of the Trainer. A wrong rule may fit one batch by chance, or fit only the first."""
PROBED_PIECES = 3
"""How many of its pieces of a batch a rank keeps for them."""
MOST_ROWS, MOST_GROWTH = 65, 16
"""To see where a value such as `x[:8]` ends, one probe repeats a piece's samples. It exceeds these limits only for a
slice that it has seen the step take."""
PAIRS = 8
"""How many pairs of samples are tried on a whole number that looks like a maximum."""
CUT = "The batch is cut into pieces"
PER_SAMPLE = "Keep a value for each sample and reduce those at the epoch's end, or use a torchmetrics metric"


@dataclass
class _Findings:
    """What the probes of one step on one loader have shown. All ranks have the same."""

    verdicts: Verdicts = field(default_factory=dict)
    probes: Counter[tuple[str, Slot]] = field(default_factory=Counter)
    """How often each slot was probed, for each reason."""
    telling: Counter[Slot] = field(default_factory=Counter)
    obstacle: str = "its weights are sharded, or it runs on XLA"
    """Why the last probe that failed did so."""
    named: set[str] = field(default_factory=set)
    """The logged values of which a warning has said that their rule is a guess."""

    def want(self, reason: str, slots: set[Slot], limit: int) -> bool:
        """Counts a probe for those of the slots that have not had enough, and tells whether there are any."""
        wanted = [(reason, slot) for slot in slots if self.probes[reason, slot] < limit]
        self.probes.update(wanted)
        return bool(wanted)

    def want_more(self, joined: Joined) -> bool:
        unsettled = {slot for slot in joined.differing if self.telling[slot] < LEAST_PROBES}
        return self.want("open", joined.open, MOST_PROBES) | self.want("unsettled", unsettled, MOST_PROBES)


class Where(NamedTuple):
    stage: str
    """ "train", "validation", "test" or "predict"."""
    loader: int | None
    """The index among several loaders."""
    batch: int


Sample = tuple[Any, int]
"""A piece's data, with its number of samples."""
Trial = tuple[Any, int, list[int], int]
"""A `Sample`, the rows of it that a probe takes, and where it cuts those in two."""
RunPiece = Callable[[Where, Any, list[int]], Record]


class Batches:
    """One rank's records of the present batch."""

    def __init__(
        self, module: Any, world: World, run_piece: RunPiece, tolerance: float | None, schedule: Schedule
    ) -> None:
        """With no `tolerance` the step is never probed."""
        self._module, self._world, self._run_piece, self._tolerance = module, world, run_piece, tolerance
        self.where: Where | None = None
        self._runs: dict[int, list[Record]] = defaultdict(list)
        """By the piece's number. A piece runs again under SAM, L-BFGS or a BatchLoss, or when memory ran out."""
        self._samples: list[Sample] = []
        self._findings: dict[tuple[str, int | None], _Findings] = defaultdict(_Findings)
        self._schedule = schedule
        self._layers = layers_in(module).keys() - lightning_modules(module).keys()
        self._has_named_outside = False

    def add(self, number: int, record: Record, data: Any) -> None:
        self._runs[number].append(record)
        self._samples = [*self._samples, (data, len(record.rows))][:PROBED_PIECES]

    def discard(self) -> None:
        self.where, self._runs, self._samples = None, defaultdict(list), []
        self._schedule.settle()

    def finish(self, runs: slice = slice(-1, None)) -> list[dict[Effect, list[Any]]]:
        """The whole batch's effects, for each of these `runs` of its pieces. All ranks call it."""
        where, samples, own = self.where, self._samples, {number: each[runs] for number, each in self._runs.items()}
        try:
            return self._finish(where, samples, own) if where is not None else []
        finally:
            self.discard()

    def _finish(
        self, where: Where, samples: list[Sample], own: dict[int, list[Record]]
    ) -> list[dict[Effect, list[Any]]]:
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
        findings, probed = self._findings[where[:2]], False
        latest = cache(partial(Joined, records, findings.verdicts, self._layers, partial(self._constants, where)))
        if len(records) > 1 and self._tolerance is not None:
            probe = Probe(self._module, self._world.device, partial(self._run_piece, where), self._tolerance)
            for trial in self._trials(findings, records, samples, latest, partial(self._lengthened, probe, where)):
                with self._schedule.preserved():
                    own = probe(where.stage == "train", *trial) if trial else None
                for found in self._gather(own):
                    findings.obstacle = found if isinstance(found, str) else findings.obstacle
                    probed |= isinstance(found, dict)
                    for slot, wrong in found.items() if isinstance(found, dict) else ():
                        findings.verdicts[slot] = findings.verdicts.get(slot, set()) | wrong
                        findings.telling[slot] += TELLING in wrong
                latest.cache_clear()
        joined = latest()
        # A count that was 0 in this probe may well show its rule in the next.
        guessed = {slot: effect for slot, effect in joined.guessed.items() if not (probed and slot in joined.open)}
        step = f"{'training' if where.stage == 'train' else where.stage}_step"
        self._report_outside(records, step)
        self._report_training(joined, findings)
        self._report(joined, findings, set(guessed.values()), step)
        self._report_guesses(joined, findings, guessed, step)
        return joined.effects

    def _constants(self, where: Where) -> set[float]:
        module = self._module
        settings = (*vars(module).values(), *(fields(module.hparams) or {}).values())
        places = (module.current_epoch, module.global_step, where.batch)
        return {*places, *(place + 1 for place in places), *(each for each in settings if type(each) in (int, float))}

    def _trials(
        self,
        findings: _Findings,
        records: list[Record],
        samples: list[Sample],
        joined: Callable[[], Joined],
        lengthened: Callable[[Any, int, int], Trial],
    ) -> Iterator[Trial | None]:
        """What this rank probes, for as long as the `joined` records need it. All ranks get equally many."""
        sizes = [len(record.rows) for record in records]
        slots = joined().slots | ({LOSS} if all(LOSS in record.effects for record in records) else set())
        is_new = findings.want("new", slots, LEAST_PROBES)
        is_long = findings.want(f"long {sum(sizes).bit_length()}", joined().with_rows, 1 if sum(sizes) > 2 else 0)
        if findings.want_more(joined()) | is_new | is_long:
            yield from self._usual_trials(findings, sizes, samples, joined, lengthened if is_long else None)
        # A number of distinct classes or codes fits a maximum for as long as one part has them all. Two samples tell.
        if findings.want("largest", joined().largest, LEAST_PROBES):
            for other in range(1, min(PAIRS + 1, max(sizes))):
                yield (*samples[0], [0, 0, other, other], 2) if samples and other < samples[0][1] else None

    def _usual_trials(
        self,
        findings: _Findings,
        sizes: list[int],
        samples: list[Sample],
        joined: Callable[[], Joined],
        lengthened: Callable[[Any, int, int], Trial] | None,
    ) -> Iterator[Trial | None]:
        ranks = self._world.size
        turns, everyone = min(PROBED_PIECES, -(-len(sizes) // ranks)), None
        if max(sizes) == 1:  # one sample cannot tell a mean from an extreme
            everyone = [sample for each in self._gather(samples) for sample in each]
            samples = [_pair(everyone, turn) or everyone[turn % len(everyone)] for turn in range(turns)]
        for turn in range(turns):
            if turn and not findings.want_more(joined()):
                break
            yield _on_its_own(*samples[turn]) if turn < len(samples) else None
        if lengthened:
            yield lengthened(*samples[0], sum(sizes)) if samples and samples[0][1] > 1 else None
        # Each piece may be uniform while the pieces differ. Then it takes two of them to show the rule.
        for turn in range(turns):
            if not findings.want_more(joined()):
                return
            everyone = everyone or [sample for each in self._gather(samples) for sample in each]
            first = (turn * ranks + self._world.rank) % len(everyone)
            pair = _pair(everyone, first)
            yield (*pair, list(range(pair[1])), everyone[first][1]) if pair else None
        if findings.want_more(joined()):  # only a sample that is in both parts tells a count of 1 from a constant
            yield (*samples[0], [*range(samples[0][1])] * 2, samples[0][1]) if samples else None

    def _lengthened(self, probe: Probe, where: Where, data: Any, size: int, batch_size: int) -> Trial:
        """The first sample stands only once, so that the first rows differ from any others."""
        length = max(size, min(batch_size, MOST_ROWS, size * MOST_GROWTH))
        if length < batch_size:
            with self._schedule.preserved():
                length = max(length, probe.longest_slice(where.stage == "train", data, size, batch_size) + 1)
        return data, size, [0, *(1 + row % (size - 1) for row in range(length - 1))], 1

    def _report_outside(self, records: list[Record], step: str) -> None:
        """What only one piece changes is harmless, such as a file for each sample."""
        pieces = Counter(name for record in records for name in record.outside)
        names = {name for record in records for name, adds in record.outside.items() if adds or pieces[name] > 1}
        if names and not self._has_named_outside:
            self._has_named_outside = True
            self._world.warn(
                f"{step} changes {', '.join(sorted(names)[:5])}, outside the module. That happens for each piece of a "
                "batch, in the piece's process, and again whenever the step is repeated or probed. Keep the values in "
                "an attribute of the module, which holds them after the call too. Write a file in on_train_batch_end "
                "or at the epoch's end, under `if self.trainer.is_global_zero`."
            )

    def _report_training(self, joined: Joined, findings: _Findings) -> None:
        joined.effects.pop(NO_LOSS, None)
        if len(joined.effects.pop(SCHEDULE, ())) > 1 or SCHEDULE in (*joined.partial, *joined.inexact):
            raise SetupError(
                f"{CUT}, and the step changes the optimizer's settings or a scheduler in a way "
                "that depends on its piece. Do that in on_before_optimizer_step or on_train_batch_end, which run once "
                f"for the whole batch, or {UNCUT}."
            )
        if NO_LOSS in joined.partial:
            self._world.warn(
                f"{CUT}, and training_step returns None for only some of them. So only their "
                f"samples are left out, while Lightning skips the whole batch. To skip it, {UNCUT}. To leave out a "
                "piece on purpose, return abreast.Output(None)."
            )
        if "mean" in findings.verdicts.get(LOSS, ()):
            self._world.warn(
                f"{CUT}, and the loss of training_step is not a mean over its samples. So the "
                "gradient and the logged loss differ from the whole batch's. If the loss mixes samples, as a "
                "contrastive or Dice loss does, return an abreast.BatchLoss. If it is a mean over something else, such "
                "as tokens, return abreast.Output(loss, weight=their number). If it is a sum, return the mean. "
                f"Otherwise, as when the step or a hook normalizes over the batch, {UNCUT}."
            )

    def _report(self, joined: Joined, findings: _Findings, guessed: set[Effect], step: str) -> None:
        for effect in joined.of_one_piece:
            self._world.warn(
                f"{CUT}, and their values for {_describe(effect)} in {step} cannot be joined. "
                "So that layer keeps the attributes of one piece, which is harmless for a cache or a value that is "
                f"used within the step. If you need the whole batch's value, {UNCUT}."
            )
        for effect in joined.capped - {*joined.of_one_piece}:
            self._world.warn(
                f"{CUT}, and {step} seems to put the first few rows of each in "
                f"{_describe(effect)}, so it gets those of every piece. Keep all rows, and slice them where they are "
                f"used, or {UNCUT}."
            )
        for effect, values in joined.effects.items():
            name = _describe(effect, joined.inexact.get(effect, ()))
            if len(values) > 1 and effect.kind not in ("metric", "helper", "append"):
                raise SetupError(
                    f"{CUT}, and their values for {name} in {step} cannot be joined, since they "
                    "differ in shape or structure. Give them the samples on their first axis, and one padded length."
                )
            if len(values) > 1 and effect.kind == "append":
                self._world.warn(
                    f"{CUT}, and what {step} appends to {name} differs in shape or kind between "
                    "them. So the list gets an entry for each piece, in order, and not one for each batch. Keep "
                    "tensors that have the samples on their first axis and one padded length, or a list of samples."
                )
            if effect in joined.inexact and effect.kind in KEPT:
                raise SetupError(
                    f"{CUT}, and what {step} puts in {name} is not a mean, a sum, an extreme or "
                    f"a row for each sample, so the pieces' values do not give the batch's. {PER_SAMPLE}. If it is a "
                    "training loss that mixes samples, as a Dice loss does, return an abreast.BatchLoss and read the "
                    f'history\'s "loss". You can also {UNCUT}.'
                )
            if effect in joined.inexact and not (effect in joined.losses and "mean" in findings.verdicts.get(LOSS, ())):
                self._world.warn(
                    f"{CUT}, and {name} in {step} is not a mean, a sum or an extreme over its "
                    "samples, so it differs from the whole batch's value. If it is a mean over something else, such "
                    "as target tokens, give self.log their number as batch_size. Otherwise use a torchmetrics metric, "
                    f"or {UNCUT}."
                )
            elif effect in guessed and effect.kind in KEPT:
                self._world.warn(
                    f"{CUT}, and {step} does not show how to join what it puts in {name}. A "
                    "number on which the pieces agree is kept, even if it is a count. Any other is taken for a mean "
                    f"over the samples, or if it is an integer for a count. {PER_SAMPLE}."
                )

    def _report_guesses(self, joined: Joined, findings: _Findings, guessed: dict[Slot, Effect], step: str) -> None:
        """The training loss is left out, since the Trainer takes it for a mean in any case."""
        logs = {slot: each for slot, each in guessed.items() if each.kind in REPORTED and each not in joined.losses}
        described = {repr(each.target.name) if each.kind == "log" else _describe(each) for each in logs.values()}
        if names := sorted(described - findings.named):
            findings.named.update(names)
            verdicts = [findings.verdicts[slot] for slot in logs if slot in findings.verdicts]
            reason = "the values are random" if any(RANDOM in each for each in verdicts) else "the probes do not tell"
            self._world.warn(
                f"{CUT}, and {step} does not show whether it logs means or sums as "
                f"{', '.join(names)}, since {reason if verdicts else findings.obstacle}. Each is taken for "
                "a mean over the samples, or for what its reduce_fx names, and is right if it is that. For any other "
                f"value, such as a count, give a torchmetrics metric a value for each sample, or {UNCUT}."
            )


def _on_its_own(data: Any, size: int) -> Trial:
    # A piece of one or two samples is too small for unequal parts, so its last sample is taken twice.
    rows = list(range(size)) if size > 2 else [*range(size), size - 1]
    return data, size, rows, max(1, len(rows) // 3)


def _pair(samples: list[Sample], first: int) -> Sample | None:
    two = [samples[place % len(samples)] for place in (first, first + 1)]
    with suppress(Unjoinable):
        return concatenated([data for data, _ in two]), sum(size for _, size in two)
    return None


def _describe(effect: Effect, slot: Slot = ()) -> str:
    if effect.kind == "log":
        return f"self.log({effect.target.name!r})"
    if effect.kind in ("metric", "helper"):
        return f"the input of self.{effect.target[0]}"
    if effect.kind == "logger":
        return f"the logger's {effect.target[1]!r}"
    if effect.kind == "argument":
        return f"the {effect.target}"
    owner, name, *keys = effect.target
    if inside := slot[3:] if effect.kind == "append" else slot[2:]:
        keys += [-1, *inside] if effect.kind == "append" else inside
    return ".".join(filter(None, ("self", owner, name))) + "".join(f"[{key!r}]" for key in keys)
