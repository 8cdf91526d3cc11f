"""The two ways to watch a run: callbacks, on every rank, and loggers, in the calling process."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from abreast.fitting.run import Run

Record = dict[str, Any]


class Callback:
    """Runs on every rank. With `state_dict` and `load_state_dict` it is checkpointed and handed back from rank 0."""

    def setup(self, run: Run, stage: str) -> None:
        """The process is connected and the model placed. `stage` is "fit", "evaluate" or "predict"."""

    def on_fit_start(self, run: Run) -> None: ...

    def on_fit_end(self, run: Run) -> None: ...

    def on_epoch_start(self, run: Run) -> None: ...

    def on_epoch_end(self, run: Run) -> None: ...

    def on_step_start(self, run: Run) -> None: ...

    def on_step_end(self, run: Run) -> None: ...

    def on_validation_start(self, run: Run) -> None: ...

    def on_validation_end(self, run: Run) -> None: ...

    def on_gradients(self, run: Run, optimizer: str) -> None:
        """The whole batch's gradients of that optimizer are in `.grad`: exchanged, unscaled and not yet clipped."""

    def teardown(self, run: Run, stage: str) -> None:
        """The stage is over, perhaps through an error, so other ranks may be gone."""


class Logger:
    """Lives in the calling process (on rank 0 under a launcher) and gets records made of plain values."""

    def open(self, start: Record) -> None: ...

    def log(self, record: Record) -> None: ...

    def flush(self) -> None:
        """A group of records has been logged; groups come a few times per second at most."""

    def close(self) -> None: ...
