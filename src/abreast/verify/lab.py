"""Runs trials on fresh copies. All ranks ask for the same ones and get the same records, so they decide alike."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

from abreast import comm
from abreast.comm import World
from abreast.errors import CollectiveError
from abreast.strategies import Strategy, resolve
from abreast.verify.attributes import Attribute
from abreast.verify.copies import Originals
from abreast.verify.loops import run_engine, run_plain
from abreast.verify.trial import Record, Setup, Trial, headline

Loop = Callable[[Trial], list[Record]]


def error_in(records: Sequence[Record]) -> str:
    return next((record.error for record in records if record.error), "")


def failure(records: Sequence[Record]) -> str:
    """Why a trial cannot serve as a reference, or ""."""
    return error_in(records) or ("" if any(record.gradients for record in records) else "Every step was skipped.")


class Lab:
    """`plain`, `alone` and `together` take a Setup. An error ends up in their records, since a setup may not suit."""

    def __init__(self, parts: Mapping[str, Any], world: World, strategy: Strategy | None = None) -> None:
        self.world, self.originals = world, Originals(parts, world.device, expendable=world.size > 1)
        self._engine = partial(run_engine, strategy=strategy or resolve("ddp"))
        self.plain = cache(lambda setup: self._on_main(run_plain, setup._replace(micro_batch_size=None)))
        self.alone = cache(partial(self._on_main, self._engine))
        self.together = cache(partial(self._on_all, self._engine))
        self._saved: dict[str, Any] = {}

    def as_it_is(self, setup: Setup) -> list[Record]:
        """The user's own run on all ranks, whose errors are raised."""
        return self._on_all(partial(self._engine, saved=self._saved), setup, tolerant=False)

    def resumed(self, setup: Setup, kept: tuple[Attribute, ...] = ()) -> list[Record]:
        """The second half of `as_it_is` again, from a checkpoint and on fresh copies."""
        loop = partial(self._engine, saved=self._saved, resume=True, kept=kept)
        return self._on_all(loop, setup) if self._saved else []

    def _run(self, loop: Loop, setup: Setup, world: World, tolerant: bool = True) -> list[Record]:
        with self.originals.copy() as parts:
            try:
                return loop(Trial(parts, setup, world, tolerant))
            except Exception as error:
                if not tolerant or isinstance(error, CollectiveError):
                    raise
                return [Record(0, 0, error=headline(error))]

    def _on_main(self, loop: Loop, setup: Setup) -> list[Record]:
        records = self._run(loop, setup, comm.alone(self.world.device)) if self.world.is_main else []
        return self.world.broadcast_object(records)

    def _on_all(self, loop: Loop, setup: Setup, tolerant: bool = True) -> list[Record]:
        main, *others = self.world.all_gather_object(self._run(loop, setup, self.world, tolerant))
        for records in others:
            for record, theirs in zip(main, records, strict=False):
                record.pieces |= theirs.pieces
                record.error = record.error or theirs.error
        return main
