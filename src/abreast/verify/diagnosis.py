"""Finding every cause of a difference. Each one that is found is set aside, so that it cannot hide the next."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from abreast import _torch
from abreast.batchnorm import _Synced
from abreast.data.tokens import Tokens
from abreast.state import TrainState
from abreast.verify import compare
from abreast.verify.attributes import Attribute, culprit
from abreast.verify.compare import Difference, Records, Tolerance
from abreast.verify.draws import PATTERNS
from abreast.verify.lab import Lab, error_in, failure
from abreast.verify.loading import loads_pieces
from abreast.verify.logs import Gap, differing_logs
from abreast.verify.rounding import amplified_rounding
from abreast.verify.stored import Stored
from abreast.verify.traces import BATCH, LOSS, Site, differs
from abreast.verify.trial import PieceRecord, Record, Setup
from abreast.verify.verdict import NEED_FIXED_PIECES, Cause, place_of

MOST_MUTED = 4
UNREPEATABLE = ("state", "private generator")
OF_PROCESSES = (*UNREPEATABLE, "workers", "process", "batches")
"""The causes that make one process and several differ even on the same pieces."""
WEIGHTINGS = ("sum", "weight")
"""The causes that are proved by an exact fit. Any other could also be noise that was not set aside."""


class References(NamedTuple):
    """The calling process's trials."""

    one: list[Record]
    """The user's own run on one process."""
    plain: list[Record]
    quiet: Setup
    """The setup of `plain`, which sets randomness aside."""


@dataclass
class Findings:
    several: list[Record]
    """The user's own run on several processes."""
    from_one: list[Difference]
    from_plain: list[Difference] = field(default_factory=list)
    from_resumed: list[Difference] = field(default_factory=list)
    from_strategy: list[Difference] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)
    undecided: str = ""
    """Why the run could not be compared with a plain loop."""
    remedies: dict[str, Any] = field(default_factory=dict)
    """Those that were tried and worked."""
    logs: dict[str, Gap] | None = field(default_factory=dict)
    """Those that depend on the cut, or None if they could not be compared."""


def pieces_in(records: Records) -> Iterator[PieceRecord]:
    return (piece for record in records for piece in record.pieces.values())


def check_resume(lab: Lab, setup: Setup, unbroken: Records, tolerance: Tolerance) -> tuple[list[Difference], str]:
    """How a resumed run differs from the unbroken one, and that or its error in words, if there is either."""

    def outcome(kept: tuple[Attribute, ...] = ()) -> tuple[list[Difference], str]:
        if error := error_in(resumed := lab.resumed(setup, kept)):
            return [], error
        return compare.differences(unbroken, [*unbroken[: len(unbroken) - len(resumed)], *resumed], tolerance), ""

    gap, error = outcome()
    if not gap and not error:
        return [], ""
    if lost := culprit(_changed_in(unbroken), lambda kept: not any(outcome(kept))):
        return gap, f"{lost} is lost"
    name = next((each.name for each in gap if each.kind == "buffer"), "")
    return gap, f"it fails ({error})" if error else f"the buffer {name!r} differs" if name else "its weights differ"


def _changed_in(records: Records) -> list[Attribute]:
    return list(dict.fromkeys(each for record in records for each in record.attributes))


class Diagnosis:
    """Runs on every worker."""

    def __init__(self, lab: Lab, parts: dict[str, Any], references: References) -> None:
        self.lab, (self.one, self.plain, self.quiet) = lab, references
        self.tolerance: Tolerance = parts["tolerance"]
        self.real, self.fixed = Setup(self.quiet.micro_batch_size), self.quiet.micro_batch_size is not None
        self.loads_pieces = loads_pieces(parts["data"])
        self.state = TrainState(parts["options"])
        self.state.attach(parts["model"], parts["optimizer"], parts["scheduler"])
        self.cut: Callable[[Setup], list[Record]] = lab.together
        self.undecided = ""

    def findings(self) -> Findings:
        several = self.several = self.lab.as_it_is(self.real)
        found = Findings(several, self._differences(self.one, several))
        if found.from_one and found.from_one[0].kind == "size":
            found.from_plain, found.causes = found.from_one, [Cause("sharded")]
            return found
        found.from_resumed, unresumed = check_resume(self.lab, self.real, several, self.tolerance)
        unlike_plain = self._unlike_plain(bool(found.from_one))
        suspected = self._differences(self.plain, unlike_plain)
        if found.from_one or suspected or unresumed:
            of_one = self._rounding(self.lab.alone, self.real, several) if found.from_one else None
            of_plain = self._rounding(self.lab.plain, self.quiet, unlike_plain) if suspected else None
            exact, found.causes = self._causes(bool(found.from_one and not of_one), bool(suspected and not of_plain))
            found.from_plain = [] if exact and not of_plain else suspected or found.from_one
            found.causes += [rounding] if (rounding := of_one or of_plain) else []
            if unresumed and not any(cause.name in UNREPEATABLE for cause in found.causes):
                found.causes.append(Cause("resume", detail=unresumed))
            found.remedies = self._remedies(found.causes)
        found.undecided = self.undecided
        if any(piece.has_logs for piece in pieces_in(several)):
            found.logs = differing_logs(self.lab, self.quiet, self.tolerance)
        return found

    def _unlike_plain(self, disagree: bool) -> Records:
        """A run that differs from the plain loop, if there is one. That may be noise that `quiet` did not set aside."""
        if reason := failure(self.plain):
            self.undecided = f"The plain loop failed on an uncut batch. ({reason})"
            return []
        runs = []
        if self._differences(self.plain, self.several):  # else nothing is random, and that run has answered
            runs.append(self.lab.together(self.quiet))
        if self.fixed and disagree:  # one process cuts its batches too
            runs.append(self.lab.alone(self.quiet))
        if reason := next(filter(None, map(error_in, runs)), ""):
            self.undecided = f"The run failed once its randomness was set aside. ({reason})"
            return []
        return next((run for run in runs if self._differences(self.plain, run)), [])

    def _rounding(self, run: Callable[[Setup], Records], setup: Setup, others: Records) -> Cause | None:
        return amplified_rounding(run, setup, others, self.tolerance)

    def _differences(self, ones: Records, others: Records) -> list[Difference]:
        return compare.differences(ones, others, self.tolerance)

    def _gap(self, setup: Setup) -> list[Difference]:
        return self._differences(self.lab.plain(setup), self.cut(setup))

    def _works(self, setup: Setup) -> bool:
        plain, cut = self.lab.plain(setup), self.cut(setup)
        return not failure(plain) and not error_in(cut) and [r.size for r in plain] == [r.size for r in cut]

    def _varies(self, setup: Setup, vary: str) -> Cause | None:
        """The first place in the plain loop that changes with `vary`, as a cause that has no name yet."""
        base = setup._replace(draws="same", traced=True)
        found = compare.first_site(self.lab.plain(base), self.lab.plain(base._replace(vary=vary)), self.tolerance)
        return found and Cause("", *found)

    # The causes

    def _causes(self, disagree: bool, suspected: bool) -> tuple[bool, list[Cause]]:
        """Whether the run equals the plain loop after all, and the causes."""
        setup, causes = self._find_state(self.quiet)
        if suspected and not causes:
            setup, causes = self._find_stored(setup)
        exact = not (suspected and causes)
        here_and_there = [(self.one, self.lab.alone(self.real))]
        here_and_there += [(self.plain, self.lab.plain(self.quiet))] if suspected else []
        if not setup.reset_generators and any(self._differences(*pair) for pair in here_and_there):
            exact, causes = False, [*causes, Cause("workers")]

        random = self._find_randomness(setup)
        if "collate" in random and self._works(whole := self._collated_whole(setup)):
            setup = whole
        if suspected and (of_cut := self._find_cut_causes(setup)):
            # Weights that fit what the workers compute need not fit what this process does.
            astray = any(cause.name == "workers" for cause in causes)
            exact, causes = False, causes + [each for each in of_cut if not (astray and each.name == "weight")]
        if disagree and not self.fixed:
            causes += random.values()

        drew = random or any(piece.drew for piece in pieces_in(self.plain))
        unexplained = suspected and exact and not (drew or self.undecided)
        if unexplained or (disagree and not any(not self.fixed or cause.name in OF_PROCESSES for cause in causes)):
            causes.append(self._of_processes(self.several))
        return exact and not unexplained, causes

    def _find_state(self, setup: Setup) -> tuple[Setup, list[Cause]]:
        """What gives another result when it runs again with the same seeds."""
        causes = []
        if in_data := self.loads_pieces and self._varies(setup, "loading twice"):
            causes.append(in_data._replace(name="private generator"))
        if in_step := self._varies(setup, "step twice"):
            reset = setup._replace(reset_attributes=True)
            if (left := self._varies(reset, "step twice")) != in_step:
                causes.append(self._state_behind(in_step, setup))
                setup = reset
            if left:
                causes.append(left._replace(name="private generator"))
        return setup._replace(reset_generators=any(cause.name != "state" for cause in causes)), causes

    def _find_stored(self, setup: Setup) -> tuple[Setup, list[Cause]]:
        """What a piece stores for a later step, and the next overwrites. Running a step twice does not show it."""
        twice = self.lab.plain(setup._replace(draws="same", traced=True, vary="step twice"))
        suspects = tuple(dict.fromkeys(each for record in twice for each in record.stored))

        def matters(kept_apart: tuple[Stored, ...]) -> bool:
            apart, shared = self.lab.alone(setup._replace(kept_apart=kept_apart)), self.lab.alone(setup)
            return not error_in(apart) and bool(error_in(shared) or self._differences(shared, apart))

        if not (suspects and self.fixed and matters(suspects)):
            return setup, []
        _, name = next((each for each in suspects if matters((each,))), suspects[0])
        return setup._replace(kept_apart=suspects), [Cause("state", detail=name, variant="stored")]

    def _state_behind(self, seen: Cause, setup: Setup) -> Cause:
        """The attribute's owner is to blame, rather than the layer in which its effect first shows."""

        def mends(only: tuple[Attribute, ...]) -> bool:
            return self._varies(setup._replace(reset_attributes=True, only_attributes=only), "step twice") != seen

        suspects = _changed_in(self.lab.plain(setup._replace(draws="same", traced=True, vary="step twice")))
        if (found := culprit(suspects, mends)) is None:
            return seen._replace(name="state", detail=f"a plain attribute, first seen in {place_of(seen.site)}")
        return seen._replace(name="state", site=Site(found.layer, 0, "output"), detail=str(found))

    def _find_randomness(self, setup: Setup) -> dict[str, Cause]:
        """By cause. With fixed pieces it is no fault, and only a collate function's is looked for, to set it aside."""
        sources = {"samples": "augmentation", "collate": "collate", "step": "dropout"}
        wanted = [
            vary for vary in sources if (self.loads_pieces or vary == "step") and (not self.fixed or vary == "collate")
        ]
        # What changes even with the same seeds says nothing about them.
        unseeded = [self._varies(setup, vary) for vary in ("loading twice", "step twice") if setup.reset_generators]
        found = {sources[vary]: self._varies(setup, vary) for vary in wanted}
        return {name: cause._replace(name=name) for name, cause in found.items() if cause and cause not in unseeded}

    def _find_cut_causes(self, setup: Setup) -> list[Cause]:
        """Why pieces give another result than the uncut batch, once randomness and state are set aside."""
        causes = []
        layers = {name: each for name, each in self.state.module.named_modules() if isinstance(each, _torch.BatchNorm)}
        if layers and not failure(traced := self.lab.plain(setup._replace(traced=True))):
            frozen = setup._replace(batchnorm="frozen")
            rounds = any(record.count > 1 for record in self.one)
            if site := self._first_batchnorm(traced, layers, self.lab.plain(frozen._replace(traced=True))):
                if not isinstance(layers[site[0].layer], _Synced):
                    causes.append(Cause("batchnorm", *site))
                elif rounds:
                    causes.append(Cause("process", *site, variant="rounds"))
                setup = frozen
        named = self.state.named_parameters()
        if hooked := [name for name, parameter in named.items() if any(_torch.gradient_hooks(parameter))]:
            once = self.cut(setup._replace(hooks="once"))
            if not failure(once) and (changed := self._differences(once, self.cut(setup))):
                name = next((each.name for each in changed if each.name in hooked), hooked[0])
                causes.append(Cause("hook", detail=repr(name), variant="parameter"))
            setup = setup._replace(hooks="removed")

        # With the same pieces, one process and several can differ only through the processes themselves.
        same = setup._replace(micro_batch_size=setup.micro_batch_size or self._piece_size())
        together, alone = self.lab.together(same), self.lab.alone(same)
        communicates = any(piece.communicated for piece in pieces_in(together))
        if communicates and self.fixed and any(record.count > 1 for record in alone):
            if self._gap(setup) or self._differences(alone, together):
                causes.append(self._of_processes(together))
                setup = setup._replace(micro_batch_size=None)
        elif not communicates and not error_in(alone) and self._differences(alone, together):
            if not (setup.reset_attributes or setup.reset_generators or self._rounding(self.lab.alone, same, together)):
                causes.append(self._of_processes(together))
            setup, self.cut = same, self.lab.alone
        if self._works(setup):
            return causes + self._blame(setup)
        self.undecided = "The run failed once the causes that were found had been set aside."
        return causes

    def _first_batchnorm(
        self, traced: Records, layers: dict[str, Any], frozen: Records
    ) -> tuple[Site, tuple[int, int, int]] | None:
        """The first one that uses a batch's statistics, which is where freezing them all first makes a difference."""
        found = compare.first_site(traced, frozen, self.tolerance)
        return found if found and found[0].layer in layers else None

    def _of_processes(self, records: Records) -> Cause:
        rounds = self.fixed and any(piece.communicated for piece in pieces_in(records))
        return Cause("process", variant="rounds" if rounds else "")

    def _piece_size(self) -> int:
        return -(-self.one[0].size // self.lab.world.size)

    def _blame(self, setup: Setup) -> list[Cause]:
        """What is left in the step's own arithmetic."""
        causes = self._examine(setup)
        proved = [cause for cause in causes if cause.name in WEIGHTINGS]
        for pattern in PATTERNS[PATTERNS.index(setup.draws) + 1 :] if setup.draws in PATTERNS else ():
            if _all_proved(causes) or self._draws_line_up(setup):
                break
            if self._works(simpler := setup._replace(draws=pattern)):
                setup, causes = simpler, self._examine(simpler)
        causes += [cause for cause in proved if cause.name not in (each.name for each in causes)]
        if _all_proved(causes):
            return causes

        gap = self._gap(setup)
        still = setup._replace(still_from=gap[0].step, traced=True)
        plain, cut = self.lab.plain(still), self.cut(still)
        if len(plain) <= gap[0].step or len(cut) <= gap[0].step:  # the step cannot be looked into
            return causes
        whole = self._collated_whole(setup)
        if self.loads_pieces and not setup.collate_whole and self._works(whole) and self._collating_matters(setup):
            task = next(iter(plain[gap[0].step].pieces), ("", 0))[0]
            ones, others = (each[gap[0].step].traces_of(task) for each in (plain, cut))
            name = "padding" if differs(ones, others, BATCH, self.tolerance.activations) is None else "collate"
            return [Cause(name, BATCH, (gap[0].step, 0, 0)), *self._blame(whole)]
        if noise := self._noise(setup, gap[0].step):
            if summed := [name for name, one, parts in _by_task(plain, cut) if compare.roughly_summed(one, parts)]:
                return [Cause("sum", task=summed[0])]
            if gap[0].size < 5 * noise:
                self.undecided = "Some of the run's randomness or state could not be set aside."
                return proved
        return self._blame_layers(still, causes)

    def _collated_whole(self, setup: Setup) -> Setup:
        """A batch that is collated whole cannot be cut by length."""
        by_length = isinstance(setup.micro_batch_size, Tokens)
        size = self._piece_size() if by_length else setup.micro_batch_size
        return setup._replace(collate_whole=True, micro_batch_size=size)

    def _collating_matters(self, setup: Setup) -> bool:
        """Whether the same pieces give another result when they are cut from a collated batch."""
        by_length = isinstance(setup.micro_batch_size, Tokens)
        for size in (self._piece_size(), 1) if by_length else (setup.micro_batch_size,):  # one alone has no padding
            whole, own = (self.cut(setup._replace(micro_batch_size=size, collate_whole=x)) for x in (True, False))
            if not (error_in(whole) or error_in(own)) and self._differences(whole, own):
                return True
        return False

    def _draws_line_up(self, setup: Setup) -> bool:
        """Whether each sample surely got the same stand-ins in its piece as in the whole batch."""
        tasks = _by_task(self.lab.plain(setup), self.cut(setup))
        return all(piece.layouts == whole.layouts for _, whole, pieces in tasks for piece in pieces)

    def _blame_layers(self, still: Setup, causes: list[Cause]) -> list[Cause]:
        """Samples may be mixed before the loss. Those places are then muted, to see the loss's own weighting."""
        if not any(cause.name == "loss" for cause in causes):
            return causes
        first = None
        for _ in range(MOST_MUTED):
            plain, cut = self.lab.plain(still), self.cut(still)
            found = self._mixing_site(plain, cut)
            if found is None or found[0] in still.muted:
                break
            first = first or Cause("layer", *found)
            still = still._replace(muted=(*still.muted, found[0]))
        if first is None:
            return causes if self.loads_pieces or not self._batches_differ(plain, cut) else [Cause("batches", BATCH)]
        behind = [cause for cause in self._weightings(plain, cut) if cause.name in WEIGHTINGS]
        return [first, *behind, *(cause for cause in causes if cause.name in WEIGHTINGS)]

    def _mixing_site(self, plain: Records, cut: Records) -> tuple[Site, tuple[int, int, int]] | None:
        if self._batches_differ(plain, cut) and not self.loads_pieces:
            return None
        return compare.first_site(plain, cut, self.tolerance, skip=(BATCH, LOSS))

    def _batches_differ(self, plain: Records, cut: Records) -> bool:
        found = compare.first_site(plain, cut, self.tolerance)
        return found is not None and found[0] == BATCH

    def _examine(self, setup: Setup) -> list[Cause]:
        """Keeps the weights as they are at the first step that differs, and looks at each piece's own gradient."""
        if not (gap := self._gap(setup)):
            return []
        still = setup._replace(still_from=gap[0].step, traced=True)
        plain, cut = self.lab.plain(still), self.cut(still)
        causes = self._weightings(plain, cut)
        if gap[0].kind in ("gradient", "loss"):
            task = gap[0].optimizer if gap[0].optimizer in self.state.config.steps else ""
            if any(piece.batch_loss for piece in plain[min(gap[0].step, len(plain) - 1)].pieces_of(task)):
                causes.append(Cause("loss", task=task, variant="values"))
        # A later task's buffers follow the update of an earlier one.
        if len(self.state.tasks) == 1 or gap[0].kind == "buffer":
            buffers = [each.name for each in gap if each.kind == "buffer"]
            causes += [Cause("buffer", detail=repr(name)) for name in buffers[:1]]
        return causes or [Cause("process")]

    def _weightings(self, plain: Records, cut: Records) -> list[Cause]:
        found: dict[str, dict[str, str]] = {}
        for task, whole, pieces in _by_task(plain, cut):
            name, detail = compare.weighting(whole, pieces, self.tolerance)
            if name:
                found.setdefault(task, {}).setdefault(name, detail)
        causes = []
        for task, answers in found.items():
            unsure = answers.pop("weight or sum", "")
            (name, detail), *others = (answers or {"weight": unsure}).items()
            # Answers differ where one term of the loss happened to be right on some batch.
            causes.append(Cause("loss", task=task) if others else Cause(name, detail=detail, task=task))
        return causes

    def _noise(self, setup: Setup, step: int) -> float:
        """How much the plain loop's result still changes with what should have been set aside."""
        plain = self.lab.plain(setup)
        kinds = ["step", "step twice"]
        if self.loads_pieces and not setup.collate_whole:
            kinds += ["collate", "loading twice"]
        varied = [self.lab.plain(setup._replace(vary=vary)) for vary in kinds]
        sizes = [compare.largest(plain, each, self.tolerance, step + 1) for each in varied if not failure(each)]
        return max((size for size in sizes if size > self.tolerance.gradients), default=0.0)

    # The remedies

    def _remedies(self, causes: list[Cause]) -> dict[str, Any]:
        """Tries those that need no change to the user's code. Beside other causes, they would only hide those."""
        names, remedies, lab = {cause.name for cause in causes}, {}, self.lab
        if not names or not names <= set(NEED_FIXED_PIECES):
            return {}
        if not self.fixed:
            fixed = Setup(self._piece_size())
            if not failure(lab.together(fixed)) and not self._differences(lab.alone(fixed), lab.together(fixed)):
                remedies["micro_batch_size"] = fixed.micro_batch_size
        if "batchnorm" in names:
            synced = Setup(batchnorm="synced")
            if not failure(lab.together(synced)) and not self._differences(lab.alone(Setup()), lab.together(synced)):
                remedies["sync_batchnorm"] = True
        return remedies


def _all_proved(causes: list[Cause]) -> bool:
    return all(cause.name in WEIGHTINGS for cause in causes)


def _by_task(plain: Records, cut: Records) -> Iterator[tuple[str, PieceRecord, list[PieceRecord]]]:
    for whole, record in zip(plain, cut, strict=False):
        for (task, _), piece in whole.pieces.items():
            if pieces := record.pieces_of(task):
                yield task, piece, pieces
