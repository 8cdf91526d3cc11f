"""Where the run stands in its training data."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from abreast.data.feed import Feed, check_same_data
from abreast.errors import AbreastError
from abreast.update.rig import Rig


class Cursor:
    def __init__(self, rig: Rig) -> None:
        self.rig = rig
        self.step = self.epoch = 0
        self.batch = 0
        """How many batches of this epoch are finished."""
        self.feed: Feed | None = None
        self._data: Any = None
        self._batches: Iterator[Any] | None = None
        self._current: Any = None
        self._number = self._turns = 0
        self._fingerprint: dict[str, Any] | None = None
        self._stream: dict[str, Any] = {}
        self._strict = False
        """Whether the data must be what it was, as after a resume. Between calls it may change."""

    def open(self, data: Any) -> bool:
        """Makes `data` the source of batches, and says whether an unfinished epoch of other data was given up."""
        if self._current is not None:
            self.finish(self._current)  # the user's loop left without asking for the next one
        if self.feed is not None and data is self._data:
            return False
        self.close()
        feed = self.rig.feed(data, training=True)
        fingerprint, abandoned = feed.fingerprint(), False
        try:
            if self._fingerprint is not None:
                check_same_data(self._fingerprint, fingerprint)
            if self._stream:
                feed.load_state_dict(self._stream)
        except AbreastError:
            if self._strict:
                feed.close()
                raise
            if abandoned := self.batch > 0:
                self.rig.world.warn(f"The data changed in the middle of epoch {self.epoch}, so the next epoch starts.")
                self.next_epoch()
        self.feed, self._data, self._fingerprint, self._stream, self._strict = feed, data, fingerprint, {}, False
        return abandoned

    @property
    def length(self) -> int | None:
        return self.feed.length if self.feed else None

    def next(self) -> Any:
        began = self.rig.clock.mark()
        if self._batches is None:
            assert self.feed is not None
            rig = self.rig
            self._batches = self.feed.batches(
                self.epoch, start=self.batch, micro_batch_size=lambda: rig.micro_batch_size
            )
        self._current = None
        try:
            self._current = next(self._batches, None)
        except BaseException:
            self._batches = None  # a generator that raised would look like the epoch's end
            raise
        self._number, self._turns = self.step, 0
        self.rig.clock.book("data", began)
        return self._current

    def read_ahead(self) -> None:
        """Loads the next batch now, where an accelerator has work to do meanwhile."""
        if self.feed is not None and self.feed.reads_ahead:
            with self.rig.clock.timing("data"):
                self.feed.read_ahead()

    def number_of(self, batch: Any) -> int:
        if batch is not self._current or batch is None:
            raise TypeError("The Engine takes the batch that `engine.batches(loader)` gave last. Loop over that.")
        return self._number

    def take_turn(self, batch: Any) -> tuple[int, int, int]:
        """The step, the epoch and how many gradients of this batch came before."""
        number = self.number_of(batch)
        self._turns += 1
        return number, self.epoch, self._turns - 1

    def finish(self, batch: Any) -> None:
        if batch is self._current and self.step == self._number:
            self.step += 1
            self.batch += 1

    def next_epoch(self) -> None:
        self.epoch, self.batch, self._batches = self.epoch + 1, 0, None

    def state_dict(self, streams: bool) -> dict[str, Any]:
        stream = self._stream if self.feed is None else self.feed.state_dict() if streams else {}
        return {
            "step": self.step,
            "epoch": self.epoch,
            "batch": self.batch,
            "data": self._fingerprint,
            "stream": stream,
        }

    def load_state_dict(self, state: dict[str, Any], strict: bool) -> None:
        self.close()
        self.step, self.epoch, self.batch = state["step"], state["epoch"], state["batch"]
        self._fingerprint, self._stream, self._strict = state["data"], state["stream"], strict

    def close(self) -> None:
        if self.feed is not None:
            self.feed.close()
        self.feed = self._data = self._batches = self._current = None
