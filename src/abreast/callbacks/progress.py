"""The progress display's content and rate limits. All times come from the records, not from a clock."""

from __future__ import annotations

import math
from collections import deque

from abreast.callbacks.base import Logger, Record
from abreast.callbacks.formatting import clock, duration, number, printable, resources, shares, short
from abreast.callbacks.renderers import Renderer, Status, choose_renderer
from abreast.history import headline

MAX_VALUES = 16
MAX_LRS = 3


class Progress(Logger):
    """The logger behind `Trainer(progress=True)`."""

    _renderer: Renderer
    _last: Record | None = None
    """The latest step record, until the fit ends."""

    def open(self, start: Record) -> None:
        self._renderer = choose_renderer()
        self._start = start
        self._batches: int | None = start["batches"]
        self._has_epochs = start.get("has_epochs", True)
        self._rate = "samples/s" if self._has_epochs else "steps/s"  # with no data, a step counts as one sample
        self._samples, self._tokens = 0, 0.0
        """Those of this fit."""
        self._first: Record | None = None
        # Time, step, samples and tokens, twice a second: the window for samples/s and tokens/s.
        self._recent: deque[tuple[float, int, int, float]] = deque([(start["time"], start["step"], 0, 0)], maxlen=20)
        self._row_began: tuple[float, int, float] = (start["time"], 0, 0)
        self._counts: dict[str, int] = {}
        self._shown_at: dict[str, float] = {}
        self._suppressed: dict[str, Record] = {}  # each topic's latest record, if it was not shown
        self._summary: Record | None = None
        self._now = self._rendered_at = start["time"]
        self._renderer.add_line(printable(f"abreast: {start['plan']}"), dim=True)

    def log(self, record: Record) -> None:
        kind, self._now = record["kind"], record["time"]
        if kind == "step":
            self._samples += record["samples"]
            self._tokens += record.get("weight", 0)
            self._first, self._last = self._first or record, record
        elif kind in ("epoch", "validation"):
            self._log_row(record)
        elif kind == "event":
            name = record.get("name")
            self._throttle(f"event {name}", record, burst=0 if name == "checkpoint" else 3, pause=30)
        elif kind == "summary":
            self._summary = record
        elif kind == "end":
            self._finish(record)

    def flush(self) -> None:
        if self._last is not None and self._last["time"] - self._recent[-1][0] >= 0.5:
            self._recent.append((self._last["time"], self._last["step"], self._samples, self._tokens))
        if self._renderer.pending or self._now - self._rendered_at >= self._renderer.refresh_seconds:
            self._renderer.render(self._status())
            self._rendered_at = self._now

    def close(self) -> None:
        last, self._last = self._last, None
        if last is not None:
            self._renderer.add_line(f"ended early, after step {last['step']:,}")
            self._renderer.render(None)

    def _log_row(self, record: Record) -> None:
        began, samples, tokens = self._row_began
        self._row_began = (self._now, self._samples, self._tokens)
        if record["kind"] == "epoch" and self._start["batches"] is None and self._last is not None:
            self._batches = self._last["batch"]  # a stream's next epoch will be about as long
        for topic in ("epoch", "validation"):  # an older row must not be shown after this one
            self._suppressed.pop(topic, None)
        record = {**record, "seconds": self._now - began, "samples": self._samples - samples}
        record["weight"] = self._tokens - tokens
        few = record["kind"] == "epoch" and 0 < (self._start["epochs"] or 0) - self._start["epoch"] <= 30
        self._throttle(record["kind"], record, burst=30 if few else 10, pause=1 if self._renderer.live else 5)

    def _throttle(self, topic: str, record: Record, burst: int, pause: float) -> None:
        """Shows a topic's first `burst` records, its 10th, 20th, ... 100th, 200th, and any after `pause` seconds."""
        count = self._counts[topic] = self._counts.get(topic, 0) + 1
        round_number = burst > 0 and count >= 10 and len(str(count).rstrip("0")) == 1
        if count <= burst or round_number or self._now - self._shown_at.get(topic, self._start["time"]) >= pause:
            self._suppressed.pop(topic, None)
            self._show(topic, record)
        else:
            self._suppressed[topic] = record

    def _show(self, topic: str, record: Record) -> None:
        self._shown_at[topic] = self._now
        if record["kind"] == "event":
            count = self._counts[topic]
            suffix = f" ({count:,} so far)" if count > 3 and record.get("name") != "checkpoint" else ""
            text = f"step {record['step']:,}: {record.get('message') or record.get('name')}{suffix}"
            self._renderer.add_line(printable(text), dim=True)
            return
        values, seconds, left = record["values"], record["seconds"], self._seconds_left()
        cells = [("epoch", self._epoch_number(record))] if self._has_epochs else []
        cells += [("step", f"{record['step']:,}")]
        cells += [(printable(name), _fixed_width(values[name])) for name in headline(values)[:MAX_VALUES]]
        optional = [
            ("time", duration(seconds)),
            (self._rate, short(record["samples"] / seconds) if seconds > 0 else ""),
        ]
        if self._last is not None and "weight" in self._last:
            optional.append(("tokens/s", short(record["weight"] / seconds) if seconds > 0 else ""))
        if self._last is not None:
            optional += [(printable(k), f"{v:.2e}") for k, v in self._last["values"].items() if _is_lr(k)][:MAX_LRS]
        if self._last is not None and self._start.get("tokens"):
            optional.append(("total tokens", self._tokens_done(self._last)))
        if left is not None and left >= 10 and not self._renderer.live:
            optional.append(("left", clock(left)))
        self._renderer.add_row(cells, [cell for cell in optional if cell[0] not in values])

    def _finish(self, end: Record) -> None:
        for topic, record in sorted(self._suppressed.items(), key=lambda item: (item[1]["step"], "name" in item[1])):
            self._show(topic, record)
        text = f"{end['status']} at step {end['step']:,} after {duration(end['time'] - self._start['time'])}"
        self._last = None
        self._renderer.add_line(text)
        if self._summary is None:
            return
        self._renderer.add_line(f"time: {shares(self._summary['seconds'])}", dim=True)
        self._renderer.add_line(resources(self._summary), dim=True)
        if self._summary["advice"]:
            self._renderer.add_line(self._summary["advice"])

    def _epoch_number(self, record: Record) -> str:
        total = self._start["epochs"]
        return f"{record['epoch'] + 1}/{total}" if total else f"{record['epoch'] + 1}"

    def _tokens_done(self, last: Record) -> str:
        return f"{short(last['tokens'])}/{short(self._start['tokens'])}"

    def _steps_left(self, last: Record) -> int | None:
        limits = []
        if self._start["steps"] is not None:
            limits.append(self._start["steps"] - last["step"])
        if self._start["epochs"] is not None and self._batches:
            limits.append((self._start["epochs"] - last["epoch"]) * self._batches - last["batch"])
        if self._start.get("tokens") and self._tokens:  # at this fit's mean weight of a step
            steps = last["step"] - self._start["step"]
            limits.append(math.ceil((self._start["tokens"] - last["tokens"]) * steps / self._tokens))
        return max(0, min(limits)) if limits else None

    def _seconds_left(self) -> float | None:
        """Extrapolates the mean step time since the first step: without start-up, with validation and saving."""
        first, last = self._first, self._last
        if first is None or last is None or first is last or (steps := self._steps_left(last)) is None:
            return None
        return max(0, steps * (self._now - first["time"]) / (last["step"] - first["step"]))

    def _status(self) -> Status | None:
        last = self._last
        if last is None:
            return None
        time, step, samples, tokens = self._recent[0]
        seconds, steps = max(last["time"] - time, 1e-9), max(last["step"] - step, 1)
        steps_left, seconds_left = self._steps_left(last), self._seconds_left()
        done, total = last["batch" if self._has_epochs else "step"], self._batches
        if steps_left is not None and (total is None or done + steps_left < total):
            total = done + steps_left
        if total is not None and done > total:  # a stream that is longer than in the epoch before
            total = None
        fields = [(0, f"{done:>{len(str(total))}}/{total}" if total else f"{done}")]
        values = last["values"]
        rates = [name for name in values if _is_lr(name)][:MAX_LRS]
        for index, name in enumerate([name for name in values if not _is_lr(name)][:MAX_VALUES]):
            fields.append((5 if index else 1, f"{printable(name)} {_fixed_width(values[name])}"))
        fields += [(4, f"{printable(name)} {values[name]:.2e}") for name in rates]
        fields.append((4 if "weight" in last else 3, f"{short((self._samples - samples) / seconds)} {self._rate}"))
        if "weight" in last:
            fields.append((3, f"{short((self._tokens - tokens) / seconds)} tokens/s"))
        if self._start.get("tokens"):
            fields.append((2, f"{self._tokens_done(last)} tokens"))
        if total is not None:
            left = f"{clock((total - done) * seconds / steps)} left"
            if seconds_left is not None and steps_left != total - done:
                left += f", {clock(seconds_left)} in all"
            fields.append((2, left))
        title = f"epoch {self._epoch_number(last)}" if self._has_epochs else "step"
        return Status(title, done / total if total else None, fields)


def _fixed_width(value: float) -> str:
    """Keeps trailing zeros, so that a column's width stays the same."""
    return f"{value:.4f}" if 0.01 <= abs(value) < 10 or value == 0 else number(value)


def _is_lr(name: str) -> bool:
    return name == "lr" or name.startswith("lr/")
