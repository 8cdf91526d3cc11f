"""Starting a node's worker processes, watching them, and ending them."""

from __future__ import annotations

import codecs
import contextlib
import logging
import os
import pickle
import selectors
import shutil
import socket
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from abreast.errors import CollectiveError, WorkerError
from abreast.launcher import serialization, warm_start
from abreast.launcher.failures import Failure, cause_among
from abreast.launcher.fork_server import Channel
from abreast.launcher.signals import Signals
from abreast.launcher.worker import RECEIVED, WorkerSpec

UNWIND_WAIT = 1.0
"""After a failure, the seconds that other ranks get to report theirs and to finish writing a checkpoint."""
EXIT_WAIT = 30.0
"""The seconds that workers get for their threads and atexit functions after a success."""


class WorkerGroup:
    """One attempt's workers. When `run` returns or raises, none is left."""

    def __init__(
        self, orders: Sequence[WorkerSpec], payload: serialization.Payload, on_message: Callable[[Any], None] | None
    ) -> None:
        self._orders, self._payload, self._on_message = orders, payload, on_message
        self._warm = orders[0].device.type != "xla"
        self._pids: dict[int, int] = {}
        self._ended: set[int] = set()
        self._reported: set[int] = set()
        self._done: set[int] = set()
        self._unpacked = 0
        self._warned: set[tuple[str, str, int]] = set()
        self._unsent: list[int] = []
        self._deadline: float | None = None
        self.on_unpacked: Callable[[], None] = lambda: None
        self.results: dict[int, list[Any]] = {}
        self.failures: list[Failure] = []
        self.interrupted = 0

    def run(self, signals: Signals) -> None:
        with contextlib.ExitStack() as self._cleanup:
            self._selector = self._cleanup.enter_context(selectors.DefaultSelector())
            self._folder = tempfile.mkdtemp(prefix="abreast-")
            self._cleanup.callback(shutil.rmtree, self._folder, ignore_errors=True)
            signals.listeners.append(self._forward)
            self._cleanup.callback(signals.listeners.remove, self._forward)
            if signals.received and not self._unsent:
                self._unsent.append(signals.received)
            streams = [self._stream("stdout"), self._stream("stderr")]
            if self._start(streams, signals):
                self._listen(lambda: len(self._done) == len(self._orders))
                self._dismiss()

    def _start(self, streams: list[int], signals: Signals) -> bool:
        ends = [warm_start.channel_pair() for _ in self._orders]
        self._channels = [ours for ours, _ in ends]
        for channel in (channel for pair in ends for channel in pair):
            self._cleanup.callback(channel.close)
        if not self._fork([theirs for _, theirs in ends], signals):
            return False
        try:
            directory = os.getcwd()
        except FileNotFoundError:
            directory = ""
        nothing = os.open(os.devnull, os.O_RDONLY)
        self._cleanup.callback(os.close, nothing)
        for index, (channel, orders) in enumerate(zip(self._channels, self._orders, strict=True)):
            ends[index][1].close()
            stdin = 0 if orders.info.rank == 0 and os.isatty(0) else nothing  # for breakpoint()
            with contextlib.suppress(ConnectionError):  # the supervisor will say how it died
                channel.send((dict(os.environ), directory, sys.path), [stdin, *streams])
                channel.send(orders, self._payload.fds())
            self._selector.register(channel, selectors.EVENT_READ, lambda index=index: self._hear(index))
        self._selector.register(self._supervisor, selectors.EVENT_READ, self._hear_supervisor)
        for number in self._unsent:
            self._forward(number)
        return True

    def _fork(self, channels: list[Channel], signals: Signals) -> bool:
        """False if a signal came first. A server ends when an import makes it unsafe, and then the next is tried."""

        def interrupted() -> bool:
            return bool(signals.received) and not self._orders[0].catching

        for _ in range(warm_start.MAX_LOST + 3):
            self._supervisor, theirs = warm_start.channel_pair()
            self._cleanup.callback(self._hang_up, self._supervisor)
            with contextlib.closing(theirs):  # while we hold this end, the server's death does not close the channel
                server_runs = warm_start.ask_for_supervisor(theirs, self._folder, warm=self._warm)
                while not self._supervisor.has_news(0.1) and server_runs():
                    if interrupted():
                        return False
            with contextlib.suppress(EOFError, ConnectionError):
                self._supervisor.receive()  # the server's receipt
                for index, channel in enumerate(channels):
                    self._supervisor.send(index, [channel.fileno()])
                    while index not in self._pids:
                        if interrupted():
                            return False
                        if self._supervisor.has_news(0.1):
                            self._note(*self._supervisor.receive()[0])
                return True
            if self._pids:
                break
        raise WorkerError(
            f"Workers could not be started. Check memory, and that `{sys.executable} -c 'import torch'` works."
        )

    def _hang_up(self, supervisor: Channel) -> None:
        """The supervisor then kills what is left, and closes its end once that is done."""
        with contextlib.closing(supervisor), contextlib.suppress(OSError, EOFError):
            supervisor.socket.shutdown(socket.SHUT_WR)
            while self._pids and supervisor.has_news(5):
                supervisor.receive()

    def _forward(self, number: int) -> None:
        if len(self._pids) < len(self._orders):
            self._unsent.append(number)
            return
        for index, pid in self._pids.items():
            if index not in self._ended:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)

    def _listen(self, finished: Callable[[], bool]) -> None:
        while not finished() and (self._deadline is None or time.monotonic() < self._deadline):
            for key, _ in self._selector.select(0.1):
                if key.fd in self._selector.get_map():
                    key.data()

    def _dismiss(self) -> None:
        self._deadline = time.monotonic() + (UNWIND_WAIT / 2 if self.failures else EXIT_WAIT)
        for index in self._done - self._ended:
            with contextlib.suppress(OSError):
                self._channels[index].send(None)
        self._listen(lambda: self._done <= self._ended)

    def _hear(self, index: int) -> None:
        try:
            (kind, *details), fds = self._channels[index].receive()
        except EOFError:
            self._selector.unregister(self._channels[index])
            return
        if kind in ("results", "failure"):
            self._reported.add(index)
            with contextlib.suppress(OSError):
                self._channels[index].send(RECEIVED)
            try:
                values = list(serialization.deserialize(details[0], fds, known=self._payload.definitions)[0].values())
            finally:
                for fd in fds:
                    os.close(fd)
            if kind == "results":
                self.results[index] = values
            else:
                self._fail(values[0])
        elif kind == "interrupted":
            self._reported.add(index)
            self.interrupted = details[0]
        elif kind == "done":
            self._done.add(index)
            self._learn(details[0])
        elif kind == "unpacked":
            self._learn(details[0])
            self._unpacked += 1
            if self._unpacked == len(self._orders):
                self.on_unpacked()
        elif kind == "message" and self._on_message is not None:
            self._on_message(pickle.loads(details[0]))
        elif kind == "warning":
            self._warn(*details)
        elif kind == "log":
            logging.root.handle(logging.makeLogRecord(details[0]))

    def _learn(self, modules: list[str]) -> None:
        if self._warm:
            warm_start.learn(modules)

    def _hear_supervisor(self) -> None:
        try:
            self._note(*self._supervisor.receive()[0])
        except EOFError:
            self._selector.unregister(self._supervisor)
            if len(self._done) < len(self._orders):
                raise WorkerError(
                    "The process that watches the workers was killed, perhaps for lack of memory."
                ) from None
            self._ended.update(self._pids)

    def _note(self, kind: str, index: int, number: int) -> None:
        if kind == "started":
            self._pids[index] = number
            return
        channel = self._channels[index]
        while channel.fileno() in self._selector.get_map() and channel.has_news(0):  # its last words come first
            self._hear(index)
        self._ended.add(index)
        self._done.add(index)
        if index not in self._reported:
            self._fail(Failure.of_death(self._orders[index].info.rank, number))

    def _fail(self, failure: Failure) -> None:
        self.failures.append(failure)
        self._deadline = self._deadline or time.monotonic() + UNWIND_WAIT
        if CollectiveError not in failure.kinds:  # which the others are about to find out in more detail
            for channel in self._channels:
                with contextlib.suppress(OSError):
                    channel.send(f"rank {failure.rank} has failed.")

    @property
    def cause(self) -> Failure | None:
        return cause_among(self.failures) if self.failures else None

    def _warn(self, text: str, kinds: list[tuple[str, str]], filename: str, line: int, module: str) -> None:
        if (text, filename, line) not in self._warned:
            self._warned.add((text, filename, line))
            loaded = (getattr(sys.modules.get(home), name, None) for home, name in kinds)
            warnings.warn_explicit(text, next(kind for kind in loaded if kind is not None), filename, line, module)

    def _stream(self, name: str) -> int:
        """The descriptor for workers to print to: ours, or a pipe where sys.stdout is not a file, as in a notebook."""
        stream = getattr(sys, name)
        if stream is not None and stream is getattr(sys, f"__{name}__") and not stream.closed:
            stream.flush()
            return stream.fileno()
        source, sink = os.pipe()
        os.set_blocking(source, False)
        decoder = codecs.getincrementaldecoder("utf-8")("replace")

        def copy() -> None:
            with contextlib.suppress(BlockingIOError):
                text = decoder.decode(os.read(source, 1 << 20))
                print(text, end="", file=getattr(sys, name), flush=True)

        self._cleanup.callback(os.close, source)
        self._cleanup.callback(os.close, sink)
        self._cleanup.callback(copy)
        self._selector.register(source, selectors.EVENT_READ, copy)
        return sink
