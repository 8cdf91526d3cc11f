"""The two ways to watch a run: callbacks, on every rank, and loggers, in the calling process."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from abreast.run import Run

Record = dict[str, Any]


class Callback:
    """Runs on every rank. Override the events that you need; each gets the `Run`.

    With `state_dict` and `load_state_dict` a callback is checkpointed. Its attributes come back from rank 0.

    Attributes:
        lightweight: A class may set this to True if it draws no random numbers and its `run.stop()` and `run.save()`
            may take effect one step late on several ranks. That spares an exchange in each step. It is not inherited.
    """

    lightweight = False

    def setup(self, run: Run, stage: str) -> None:
        """The process is connected and the model placed. `stage` is "fit", "evaluate" or "predict"."""

    def on_fit_start(self, run: Run) -> None:
        """Training is about to start. A resume has restored the state."""

    def on_fit_end(self, run: Run) -> None:
        """Training is over, and the last checkpoint is written."""

    def on_epoch_start(self, run: Run) -> None:
        """An epoch starts. It is not called again when a run goes on in the middle of one."""

    def on_epoch_end(self, run: Run) -> None:
        """An epoch is over, and `run.logs` is its row of the history."""

    def on_step_start(self, run: Run) -> None:
        """A batch is about to be trained on."""

    def on_step_end(self, run: Run) -> None:
        """A batch is finished, and `run.result` says what became of it."""

    def on_validation_start(self, run: Run) -> None:
        """The validation data is about to be evaluated."""

    def on_validation_end(self, run: Run) -> None:
        """The validation is over, and `run.logs` has its values."""

    def on_gradients(self, run: Run, optimizer: str) -> None:
        """The whole batch's gradients for the `optimizer` of that name are in `.grad`, unscaled and not yet clipped."""

    def teardown(self, run: Run, stage: str) -> None:
        """The `stage` is over, perhaps through an error, so other ranks may be gone."""

    def on_checkpoint(self, run: Run, path: Path | str) -> None:
        """The checkpoint at `path`, a folder or a URL, is whole. It stays there at least until this returns."""

    def on_logs(self, run: Run) -> None:
        """`run.logs` is the history's new row, with any validation values. Add your own scores to it.

        Schedulers, loggers, early stopping and the best checkpoint then see rank 0's row. A score of None says that
        this row has none.
        """


class Logger:
    """Lives in the calling process (on rank 0 under a launcher), and gets records: dicts of plain values."""

    def open(self, start: Record) -> None:
        """A fit begins, and `start` is its first record."""

    def log(self, record: Record) -> None:
        """Takes one `record`. Its "kind" says which fields it has."""

    def flush(self) -> None:
        """A group of records has been logged; groups come a few times per second, and with each image or text."""

    def close(self) -> None:
        """The fit is over, perhaps through an error."""
