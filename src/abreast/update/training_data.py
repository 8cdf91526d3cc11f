"""Iterating over the training data, and keeping the state's position in step with it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from abreast.data.feed import Feed, check_same_data
from abreast.data.pieces import Batch
from abreast.data.wrappers import Data
from abreast.errors import DataError
from abreast.update.no_data import NoData, NoDataFeed
from abreast.update.own_batches import OwnBatches, refuse_shards_if_bitwise
from abreast.update.runner import NOTHING, ModelRunner

CONTENTS = "contents"
"""The fingerprint's key for digests of the data: as it was opened, and as it was last read. A resume ignores them."""
BETWEEN_STEPS = ("on_step_start", "on_gradients", "on_step_end", "on_validation_start", "on_logs", "on_validation_end")


@dataclass(slots=True)
class _Progress:
    """How far the Engine has come with one batch."""

    batch: Batch
    step: int = 0
    turns: int = 0
    measured: bool = False
    finished: bool = False


class TrainingData:
    def __init__(self, runner: ModelRunner, own_loop: bool = False) -> None:
        self._runner, self._state, self._timer = runner, runner.state, runner.timer
        self._may_change = own_loop or any(map(_runs_between_steps, runner.state.config.callbacks or ()))
        self._data: Data | None = None
        self._feed: Feed | None = None
        self._prepared: Feed | None = None
        self._batches: Iterator[Batch] | None = None
        self._own_batches = OwnBatches(runner)
        self._current: _Progress | None = None
        """The batch that the feed gave last."""
        self._taken: _Progress | None = None
        """The batch of the latest update: that one, or one of the user's own."""

    def _make_feed(self, data: Data) -> Feed:
        return NoDataFeed(self._runner) if isinstance(data, NoData) else self._runner.feed(data, training=True)

    def prepare(self, data: Data) -> Feed:
        """The feed that the next `open` takes. Making a second one might read a stream's first batch twice."""
        self._prepared = self._make_feed(data)
        return self._prepared

    def forget(self) -> None:
        """Lets the next `open` take any data, from its beginning."""
        self._state.data_fingerprint, self._state.stream_position, self._state.resumed = None, {}, False

    def open(self, data: Data) -> bool:
        """Makes `data` the source of batches, and says whether an unfinished epoch of other data was given up."""
        state = self._state
        self.finish_current()  # the user's loop may have left without asking for the next one
        reopened, position = self._feed is not None, state.stream_position
        if self._feed is not None:
            if data is self._data:
                return self._start_again_if_refilled(self._feed)
            position, state.stream_position = self._feed.state_dict() if state.batch else {}, {}
        prepared, self._prepared = self._prepared, None
        self.close()
        feed = prepared or self._make_feed(data)
        refuse_shards_if_bitwise(feed, self._runner)
        feed.may_change = self._may_change
        saved = dict(state.data_fingerprint or {})
        known = saved.pop(CONTENTS, None)
        if state.data_fingerprint is not None:
            feed, saved = feed.as_saved(saved, first_release=known is None)
        fingerprint, contents, abandoned = feed.fingerprint(), feed.contents(), False
        known = (known or [contents])[-1 if reopened else 0 :]
        try:
            if state.data_fingerprint is not None:
                check_same_data(saved, fingerprint)
            if state.batch and not state.resumed:
                is_new = contents not in known or feed.is_other_stream(state.epoch, position, reopened)
                abandoned = self._main_ranks(is_new)
            if position and not abandoned:
                feed.load_state_dict(position)
            if abandoned and not reopened:  # a plain loop too starts new data at its start after a `break`
                self._warn_of_new_data()
        except BaseException as error:
            # Between two calls the data may change, but not across a resume.
            if state.resumed or not isinstance(error, DataError):
                feed.close()
                raise
            if abandoned := state.batch > 0:
                self._warn_of_new_data()
        if abandoned:
            self.next_epoch()
        if state.resumed and state.step and not state.config.stateful:  # which may hold the data's generators
            feed.note_resume()
        self._feed, self._data = feed, data
        state.data_fingerprint = {**fingerprint, CONTENTS: [contents, contents]}
        state.stream_position, state.resumed = {}, False
        return abandoned

    def _start_again_if_refilled(self, feed: Feed) -> bool:
        """After a `break`, the same object may hold new samples, as a rollout buffer does."""
        if not self._state.batch or self._batches is None:
            return False
        before, now = (self._state.data_fingerprint or {})[CONTENTS][-1], feed.contents()
        # A part that changes alone, such as the samples' priorities, does not make it other data.
        changed = sum(old != new for old, new in zip(before, now, strict=True)) if len(before) == len(now) else 0
        if refilled := self._main_ranks(2 * changed > len(now)):
            self.next_epoch()
        return refilled

    def _main_ranks(self, answer: bool) -> bool:
        world = self._runner.world
        return answer if world.size == 1 else world.broadcast_object(answer)

    def _warn_of_new_data(self) -> None:
        epoch = self._state.epoch
        self._runner.world.warn(f"The data changed in the middle of epoch {epoch}, so the next epoch starts.")

    def _note_contents(self) -> None:
        if self._feed is not None and (fingerprint := self._state.data_fingerprint):
            self._state.data_fingerprint = {**fingerprint, CONTENTS: [fingerprint[CONTENTS][0], self._feed.contents()]}

    @property
    def length(self) -> int | None:
        return self._feed.length if self._feed else None

    def next(self) -> Batch | None:
        state, began = self._state, self._timer.mark()
        if starts := self._batches is None:
            assert self._feed is not None
            self._batches = self._feed.batches(
                state.epoch, start=state.batch, micro_batch_size=lambda: state.micro_batch_size
            )
        self._current = self._taken = None
        try:
            assert self._batches is not None
            with state.watch("loading") if state.watch and not starts else NOTHING:
                batch = next(self._batches, None)
        except BaseException:
            self._batches = None  # a generator that raised would look like the epoch's end
            raise
        if starts:
            self._note_contents()
        if batch is None and self._runner.undo.copies and self._feed is not None:
            self._feed.note_epoch_end()
        self._current = None if batch is None else _Progress(batch)
        self._timer.add("data", began)
        return batch

    def read_ahead(self) -> None:
        """Loads the next batch now, where an accelerator has work to do meanwhile."""
        if self._feed is not None and self._feed.reads_ahead and self._taken is self._current:
            with self._timer.timing("data"):
                self._feed.read_ahead()

    def take(self, given: Any) -> tuple[Batch, int]:
        """Begins an update on a batch from `next`, or on one of the user's own, which this cuts into pieces.

        Returns the batch, and how many the run had finished before it.
        """
        if not isinstance(given, Batch):
            with self._timer.timing("data"):
                self._taken = _Progress(self._own_batches.cut(given))
        elif self._current is not None and given is self._current.batch:
            self._taken = self._current
        else:
            raise TypeError("Of the batches from `engine.batches(loader)`, the Engine takes only the latest.")
        if not self._taken.finished:
            self._taken.step = self._state.step
        return self._taken.batch, self._taken.step

    def take_turn(self) -> tuple[int, int]:
        """The taken batch's step, and how many of its gradients were asked for before."""
        assert self._taken is not None
        self._taken.turns += 1
        return self._taken.step, self._taken.turns - 1

    def measure(self) -> bool:
        """Counts the taken batch as given to the metrics. Returns False if it has been before."""
        assert self._taken is not None
        before, self._taken.measured = self._taken.measured, True
        return not before

    def finish_taken(self) -> None:
        self._finish(self._taken)

    def finish_current(self) -> None:
        """A batch from `next` counts also if the user's loop has passed over it."""
        self._finish(self._current)

    def _finish(self, progress: _Progress | None) -> None:
        if progress is not None and not progress.finished:
            progress.finished = True
            self._state.step += 1
            self._state.batch += progress is self._current  # the user's own batches leave the place in the data alone

    def next_epoch(self) -> None:
        self._state.epoch += 1
        self._state.batch, self._batches = 0, None

    def save_position(self, after_failure: bool) -> None:
        """Collective, unless `after_failure`."""
        state = self._state
        if self._feed is not None and after_failure:
            state.stream_position = self._feed.earlier_state_dict(state.epoch, state.batch)
        elif self._feed is not None:
            state.stream_position = self._feed.state_dict()
            if state.batch:
                self._note_contents()

    def close(self) -> None:
        for feed in filter(None, (self._feed, self._prepared)):
            feed.close()
        self._feed = self._prepared = self._data = self._batches = self._current = self._taken = None


def _runs_between_steps(callback: Any) -> bool:
    """Whether a callback has code of the user's that runs within an epoch."""
    own = [vars(kind) for kind in type(callback).__mro__ if not kind.__module__.startswith("abreast.")]
    return any(event in members for members in (vars(callback), *own) for event in BETWEEN_STEPS)
