"""The progress display: what it says and how often. Its clock is the records' own times."""

from __future__ import annotations

from collections import deque

from abreast.callbacks.base import Logger, Record
from abreast.callbacks.screens import GAP, LogFile, Notebook, Status, choose_screen
from abreast.callbacks.wording import clock, duration, number, printable, resources, shares, short
from abreast.history import headline

QUIET = 30.0  # seconds after which a line of any kind is worth showing again
MAX_VALUES = 16


class Progress(Logger):
    _screen: LogFile | Notebook | None = None

    def open(self, start: Record) -> None:
        self._screen = choose_screen()
        self._start = start
        self._batches: int | None = start["batches"]
        self._samples = 0
        self._first: Record | None = None
        self._last: Record | None = None
        self._recent: deque[tuple[float, int, int]] = deque([(start["time"], start["step"], 0)], maxlen=20)
        self._epoch_began: tuple[float, int] = (start["time"], 0)
        self._counts: dict[str, int] = {}
        self._shown_at: dict[str, float] = {}
        self._held: dict[str, Record] = {}
        self._summary: Record | None = None
        self._now = self._drawn_at = start["time"]
        self._say(f"abreast: {start['plan']}", dim=True)

    def log(self, record: Record) -> None:
        kind, self._now = record["kind"], record["time"]
        if kind == "step":
            self._samples += record["samples"]
            self._first, self._last = self._first or record, record
        elif kind == "epoch":
            self._held.pop("validation", None)  # this row is newer
            began, samples = self._epoch_began
            self._epoch_began = (self._now, self._samples)
            self._offer("epoch", {**record, "seconds": self._now - began, "samples": self._samples - samples}, free=10)
            if self._start["batches"] is None and self._last is not None:  # the next epoch will be about as long
                self._batches = self._last["batch"]
        elif kind == "validation":
            self._offer("validation", record, free=10)
        elif kind == "event":
            self._offer(f"event {record.get('name')}", record, free=0 if record.get("name") == "checkpoint" else 3)
        elif kind == "summary":
            self._summary = record
        elif kind == "end":
            self._finish(record)

    def flush(self) -> None:
        assert self._screen is not None
        if self._last is not None and self._now - self._recent[-1][0] >= 0.5:
            self._recent.append((self._last["time"], self._last["step"], self._samples))
        due = self._now - self._drawn_at >= self._screen.refresh
        live = self._screen.refresh < QUIET
        if due or self._said:
            self._screen.draw(self._status() if live or not self._said else None)
            self._drawn_at, self._said = self._now, False

    def close(self) -> None:
        screen, self._screen = self._screen, None
        if screen is not None and self._last is not None:  # it failed: leave word of how far it got
            screen.line(f"ended early, after step {self._last['step']:,}")
            screen.draw(None)

    def _say(self, text: str, dim: bool = False) -> None:
        assert self._screen is not None
        self._screen.line(printable(text), dim)
        self._said = True

    def _offer(self, topic: str, record: Record, free: int) -> None:
        """Shows the first few of a topic, then ever fewer (the 10th, 20th, ... 100th, 200th), unless they are slow."""
        count = self._counts[topic] = self._counts.get(topic, 0) + 1
        round_number = free > 0 and count >= 10 and len(str(count).rstrip("0")) == 1
        if count <= free or round_number or self._now - self._shown_at.get(topic, self._start["time"]) >= QUIET:
            self._held.pop(topic, None)
            self._show(topic, record)
        else:
            self._held[topic] = record

    def _show(self, topic: str, record: Record) -> None:
        self._shown_at[topic] = self._now
        if record["kind"] == "event":
            count = self._counts[topic]
            tally = f" ({count:,} so far)" if count > 3 and record.get("name") != "checkpoint" else ""
            self._say(f"step {record['step']:,}: {record.get('message') or record.get('name')}{tally}", dim=True)
            return
        values = record["values"]
        fields = [self._epoch_name(record), f"step {record['step']:,}"]
        fields += [f"{name} {number(values[name])}" for name in headline(values)[:MAX_VALUES]]
        if record["kind"] == "epoch" and record["seconds"] > 0:
            if self._last is not None:
                fields += [f"{k} {number(v)}" for k, v in self._last["values"].items() if _is_rate(k)][:1]
            fields += [f"{short(record['samples'] / record['seconds'])} samples/s", duration(record["seconds"])]
            left = self._run_left()
            if left and left >= QUIET:
                fields.append(f"{clock(left)} left")
        self._say(GAP.join(fields))

    def _finish(self, end: Record) -> None:
        for topic, record in sorted(self._held.items(), key=lambda item: (item[1]["step"], item[0] != "epoch")):
            self._show(topic, record)
        text = f"{end['status']} at step {end['step']:,} after {duration(end['time'] - self._start['time'])}"
        self._first = self._last = None
        if self._summary is None:
            self._say(text)
            return
        self._say(f"{text}: {shares(self._summary['seconds'])}")
        self._say(resources(self._summary), dim=True)
        if self._summary["advice"]:
            self._say(self._summary["advice"])

    def _epoch_name(self, record: Record) -> str:
        total = self._start["epochs"]
        return f"epoch {record['epoch'] + 1:>{len(str(total))}}/{total}" if total else f"epoch {record['epoch'] + 1}"

    def _steps_left(self, last: Record) -> int | None:
        limits = []
        if self._start["steps"] is not None:
            limits.append(self._start["steps"] - last["step"])
        if self._start["epochs"] is not None and self._batches:
            limits.append((self._start["epochs"] - last["epoch"]) * self._batches - last["batch"])
        return max(0, min(limits)) if limits else None

    def _run_left(self) -> float | None:
        """At the pace since the first step, which leaves out the start-up and takes in validation and saving."""
        first, last = self._first, self._last
        if first is None or last is None or first is last or (steps := self._steps_left(last)) is None:
            return None
        return steps * (self._now - first["time"]) / (last["step"] - first["step"])

    def _status(self) -> Status | None:
        last = self._last
        if last is None:
            return None
        time, step, samples = self._recent[0]
        seconds, steps = max(last["time"] - time, 1e-9), max(last["step"] - step, 1)
        steps_left, run_left = self._steps_left(last), self._run_left()
        done, total = last["batch"], self._batches
        if steps_left is not None and (total is None or done + steps_left < total):
            total = done + steps_left
        if total is not None and done > total:  # a stream that is longer than in the epoch before
            total = None
        fields = [(0, f"{done:>{len(str(total))}}/{total}" if total else f"{done}")]
        for index, (name, value) in enumerate(list(last["values"].items())[:MAX_VALUES]):
            rank = 1 if index == 0 else 4 if _is_rate(name) else 5
            fields.append((rank, f"{printable(name)} {number(value) if _is_rate(name) else f'{value:#.4g}'}"))
        fields.append((3, f"{short((self._samples - samples) / seconds)} samples/s"))
        if total is not None:
            left = f"{clock((total - done) * seconds / steps)} left"
            more = run_left is not None and steps_left != total - done
            fields.append((2, f"{left}, {clock(run_left or 0)} in all" if more else left))
        return Status(self._epoch_name(last), done / total if total else None, fields)


def _is_rate(name: str) -> bool:
    return name == "lr" or name.startswith("lr/")
