"""Iterating over the training data, and keeping the state's position in step with it."""

from __future__ import annotations

from collections.abc import Iterator

from abreast.data.feed import Feed, check_same_data
from abreast.data.pieces import Batch
from abreast.data.wrappers import Data
from abreast.errors import AbreastError
from abreast.update.runner import ModelRunner


class TrainingData:
    def __init__(self, runner: ModelRunner) -> None:
        self._runner, self._state, self._timer = runner, runner.state, runner.timer
        self._data: Data | None = None
        self._feed: Feed | None = None
        self._batches: Iterator[Batch] | None = None
        self._current: Batch | None = None
        self._current_step = self._turns = 0

    def open(self, data: Data) -> bool:
        """Makes `data` the source of batches, and says whether an unfinished epoch of other data was given up."""
        state = self._state
        if self._current is not None:
            self.finish(self._current)  # the user's loop left without asking for the next one
        if self._feed is not None:
            if data is self._data:
                return False
            state.stream_position = {}
        self.close()
        feed = self._runner.feed(data, training=True)
        fingerprint, abandoned = feed.fingerprint(), False
        try:
            if state.data_fingerprint is not None:
                check_same_data(state.data_fingerprint, fingerprint)
            if state.stream_position:
                feed.load_state_dict(state.stream_position)
        except AbreastError:
            if state.resumed:  # between two calls the data may change, but not across a resume
                feed.close()
                raise
            if abandoned := state.batch > 0:
                self._runner.world.warn(
                    f"The data changed in the middle of epoch {state.epoch}, so the next epoch starts."
                )
                self.next_epoch()
        self._feed, self._data = feed, data
        state.data_fingerprint, state.stream_position, state.resumed = fingerprint, {}, False
        return abandoned

    @property
    def length(self) -> int | None:
        return self._feed.length if self._feed else None

    def next(self) -> Batch | None:
        state, began = self._state, self._timer.mark()
        if self._batches is None:
            assert self._feed is not None
            self._batches = self._feed.batches(
                state.epoch, start=state.batch, micro_batch_size=lambda: state.micro_batch_size
            )
        self._current = None
        try:
            self._current = next(self._batches, None)
        except BaseException:
            self._batches = None  # a generator that raised would look like the epoch's end
            raise
        self._current_step, self._turns = state.step, 0
        self._timer.add("data", began)
        return self._current

    def read_ahead(self) -> None:
        """Loads the next batch now, where an accelerator has work to do meanwhile."""
        if self._feed is not None and self._feed.reads_ahead:
            with self._timer.timing("data"):
                self._feed.read_ahead()

    def step_of(self, batch: Batch) -> int:
        """How many batches the run had finished before this one."""
        if batch is not self._current or batch is None:
            raise TypeError("The Engine takes the batch that `engine.batches(loader)` gave last. Loop over that.")
        return self._current_step

    def take_turn(self) -> tuple[int, int]:
        """The current batch's step, and how many of its gradients were asked for before."""
        self._turns += 1
        return self._current_step, self._turns - 1

    def finish(self, batch: Batch) -> None:
        if batch is self._current and self._state.step == self._current_step:
            self._state.step += 1
            self._state.batch += 1

    def next_epoch(self) -> None:
        self._state.epoch += 1
        self._state.batch, self._batches = 0, None

    def save_position(self, with_stream: bool) -> None:
        """Collective if `with_stream`. Without a stream's own position, a resume skips the batches that are done."""
        if self._feed is not None:
            self._state.stream_position = self._feed.state_dict() if with_stream else {}

    def close(self) -> None:
        if self._feed is not None:
            self._feed.close()
        self._feed = self._data = self._batches = self._current = None
