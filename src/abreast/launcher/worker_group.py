"""Starting a node's worker processes, watching them, and ending them."""

from __future__ import annotations

import codecs
import contextlib
import logging
import os
import pickle
import selectors
import shutil
import signal
import socket
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from abreast import comm
from abreast.errors import AbreastWarning, CollectiveError, SetupError, WorkerError
from abreast.launcher import early_errors, process_group, serialization, settings, trials, warm_start
from abreast.launcher.backend import RankCall, backend_for
from abreast.launcher.environment import Cluster
from abreast.launcher.failures import Failure, cause_among
from abreast.launcher.fork_server import Channel
from abreast.launcher.plan import Plan
from abreast.launcher.process_group import DEFAULT_TIMEOUT
from abreast.launcher.rendezvous import ALONE, RankInfo
from abreast.launcher.signals import Signals, catching_signals, leave_interrupted, state
from abreast.launcher.unwinding import Stage
from abreast.launcher.worker import RECEIVED, WorkerSpec

UNWIND_WAIT = 1.0
"""After a failure, the seconds that other ranks get to report theirs."""
HOLDING_WAIT, SAVED_WAIT = 60.0, 10.0
"""The seconds that a rank with a step to save gets to come out of native code: before another has, and after."""
EXIT_WAIT = 30.0
"""The seconds that workers get for their threads and atexit functions after a success."""


def run_in_workers(plan: Plan, task: RankCall, restarts: int) -> list[Any]:
    """Runs the task in new worker processes, and again, up to `restarts` times, if one of them dies."""
    if not hasattr(os, "fork"):
        raise SetupError("Workers are started on Linux and macOS only. Use `abreast run`, strategy 'dp', or WSL.")
    backend, catching = backend_for(plan.needs), state.active is not None
    count = backend.worker_count(plan)
    warm_start.get_server(backend.preload, compiler=task.uses_compiler)  # it imports while the task is serialized
    with comm.watching(comm.alone()):  # not with the call's timeout, which is not meant for a large dataset
        payload = serialization.serialize(serialization.with_carrier({**task.parts, "": task.fn}), shared=task.shared)
    with contextlib.closing(payload):
        specs = _specs(plan, task, count, payload.manifest, catching)
        with early_errors.telling_workers(plan, specs[0].prefix):
            return _run_attempts(specs, payload, task, restarts)


def _run_attempts(
    specs: Sequence[WorkerSpec], payload: serialization.Payload, task: RankCall, restarts: int
) -> list[Any]:
    catching, reports = specs[0].catching, dict[Any, Any]()
    with catching_signals() as signals:
        for attempt in range(restarts + 1):
            payload.refill()
            group = WorkerGroup([spec._replace(restarts=attempt) for spec in specs], payload, task.on_message)
            group.on_request = trials.Dispatcher(reports).answer_worker
            # Either frees the serialized copy of the model.
            group.on_loaded = payload.close if attempt == restarts else payload.release
            group.run(signals)
            cause = cause_among(group.failures) if group.failures else None
            if cause is None or not cause.died or signals.received or attempt == restarts:
                break
            headline = cause.text.partition("\n")[0]
            warnings.warn(f"{headline} Restart {attempt + 1} of {restarts}.", AbreastWarning, stacklevel=4)
    if cause is not None and not (signals.received and (cause.died or not catching)):
        raise cause.error()
    if group.interrupted or cause is not None or (signals.received and not catching):
        leave_interrupted(group.interrupted or signals.received, saved=False, is_main=False)
    return [result for index in sorted(group.results) for result in group.results[index]]


def _specs(
    plan: Plan, task: RankCall, count: int, manifest: serialization.Manifest, catching: bool
) -> list[WorkerSpec]:
    """A spec for each of this node's workers. In a cluster, it first waits for the other nodes."""
    prefix, node, store = "", ALONE, None
    if plan.cluster is not None:
        prefix, node = process_group.barrier(plan.cluster, task.timeout, workers=count)
        assert plan.cluster.address is not None
        store = (plan.cluster.address, plan.cluster.port)
    first, size = node.rank * count, node.size * count
    switches, generators = settings.read_switches(), settings.read_generators()
    return [
        WorkerSpec(
            info=RankInfo(first + index, size, index, count, node.rank, node.loopback, restarts=node.restarts),
            plan=replace(plan, devices=(device,), workers=None, cluster=Cluster("launch", "", first + index, size)),
            store=store,
            prefix=prefix,
            timeout=task.timeout,
            restarts=0,
            threads=process_group.threads_each(count * node.sharing_cores),
            catching=catching,
            forwards_logs=bool(logging.root.handlers),
            switches=switches,
            generators=generators,
            manifest=manifest,
            shared=task.shared,
        )
        for index, device in enumerate(plan.devices[:count])
    ]


class WorkerGroup:
    """One attempt's worker processes. When `run` returns or raises, none is left."""

    def __init__(
        self, specs: Sequence[WorkerSpec], payload: serialization.Payload, on_message: Callable[[Any], None] | None
    ) -> None:
        self._specs, self._payload, self._on_message = specs, payload, on_message
        self._preload = backend_for(specs[0].plan.needs).preload
        self._pids: dict[int, int] = {}
        self._reported: set[int] = set()  # workers that have sent a result, a failure or an interruption
        self._done: set[int] = set()  # workers that are ready to exit, or have exited
        self._exited: set[int] = set()
        self._loaded = 0
        self._loggers = comm.alone(timeout=specs[0].timeout)
        self._warned: set[tuple[str, str, int]] = set()
        self._pending_signals: list[int] = []
        self._failed_at: float | None = None
        self._stages: dict[int, tuple[Stage, float]] = {}  # what workers told last, and when
        self.on_loaded: Callable[[], None] = lambda: None
        self.on_request: Callable[[bytes], bytes]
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
            if signals.received and not self._pending_signals:
                self._pending_signals.append(signals.received)
            self._cleanup.enter_context(comm.watching(self._loggers, working=False))
            streams = [self._stream("stdout"), self._stream("stderr")]
            if self._start(streams, signals):
                self._serve_until(lambda: len(self._done) == len(self._specs) or self._has_unwound())
                self._shut_down()

    def _start(self, streams: list[int], signals: Signals) -> bool:
        ends = [warm_start.channel_pair() for _ in self._specs]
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
        for index, (channel, spec) in enumerate(zip(self._channels, self._specs, strict=True)):
            ends[index][1].close()
            stdin = 0 if spec.info.rank == 0 and os.isatty(0) else nothing  # for breakpoint()
            with contextlib.suppress(ConnectionError):  # the supervisor will say how it died
                channel.send((dict(os.environ), directory, sys.path), [stdin, *streams])
                channel.send(spec, self._payload.fds())
            self._selector.register(channel, selectors.EVENT_READ, lambda index=index: self._read_worker(index))
        self._selector.register(self._supervisor, selectors.EVENT_READ, self._read_supervisor)
        for number in self._pending_signals:
            self._forward(number)
        return True

    def _fork(self, channels: list[Channel], signals: Signals) -> bool:
        """Forks the workers, or returns False if a signal comes first. A server that exits meanwhile is replaced."""

        def interrupted() -> bool:
            return bool(signals.received) and not self._specs[0].catching

        for _ in range(warm_start.MAX_UNSAFE_IMPORTS + 3):
            self._supervisor, theirs = warm_start.channel_pair()
            self._cleanup.callback(self._disconnect, self._supervisor)
            with contextlib.closing(theirs):  # while we hold this end, the server's death does not close the channel
                self._server = warm_start.get_server(self._preload)
                self._server.fork_supervisor(theirs, self._folder)
                while not self._supervisor.poll(0.1) and self._server.process.poll() is None:
                    if interrupted():
                        return False
            with contextlib.suppress(EOFError, ConnectionError):
                self._supervisor.receive()  # the server's acknowledgement
                for index, channel in enumerate(channels):
                    self._supervisor.send(index, [channel.fileno()])
                    while index not in self._pids:
                        if interrupted():
                            return False
                        if self._supervisor.poll(0.1):
                            self._on_process_event(*self._supervisor.receive()[0])
                return True
            if self._pids:
                break
        raise WorkerError(
            f"Workers could not be started. Check memory, and that `{sys.executable} -c 'import torch'` works."
        )

    def _disconnect(self, supervisor: Channel) -> None:
        """The supervisor then kills what is left, and closes its end once that is done."""
        with contextlib.closing(supervisor), contextlib.suppress(OSError, EOFError):
            supervisor.socket.shutdown(socket.SHUT_WR)
            while self._pids and supervisor.poll(5):
                supervisor.receive()

    def _forward(self, number: int) -> None:
        if len(self._pids) < len(self._specs):
            self._pending_signals.append(number)
            return
        for index, pid in self._pids.items():
            if index not in self._exited:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)

    def _serve_until(self, finished: Callable[[], bool]) -> None:
        while not finished():
            for key, _ in self._selector.select(0.1):
                if key.fd in self._selector.get_map():
                    key.data()

    def _has_unwound(self) -> bool:
        """Whether, after a failure, no worker is worth waiting for. Those that have not noticed it are interrupted."""
        now = time.monotonic()
        if self._failed_at is None or now < self._failed_at + UNWIND_WAIT:
            return False
        saved = any(stage is Stage.FINISHED for stage, _ in self._stages.values())
        seconds = {
            Stage.HOLDING: SAVED_WAIT if saved else HOLDING_WAIT,
            Stage.SAVING: max(self._specs[0].timeout, DEFAULT_TIMEOUT),
            Stage.FINISHED: UNWIND_WAIT,
        }
        busy = {index: told for index, told in self._stages.items() if index not in self._done}
        for index, (stage, _) in busy.items():
            if stage is Stage.HOLDING:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._pids[index], signal.SIGURG)
        return all(now > max(since, self._failed_at) + seconds[stage] for stage, since in busy.values())

    def _shut_down(self) -> None:
        deadline = time.monotonic() + (UNWIND_WAIT / 2 if self.failures else EXIT_WAIT)
        for index in self._done - self._exited:
            with contextlib.suppress(OSError):
                self._channels[index].send(None)
        self._serve_until(lambda: self._done <= self._exited or time.monotonic() > deadline)

    def _read_worker(self, index: int) -> None:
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
            self._server.learn(details[0])
        elif kind == "loaded":
            self._server.learn(details[0])
            self._loaded += 1
            if self._loaded == len(self._specs):
                self.on_loaded()
        elif kind == "message":
            if isinstance(message := pickle.loads(details[0]), Stage):
                self._stages[index] = message, time.monotonic()
            elif self._on_message is not None:
                with comm.watching(self._loggers):  # while one is stuck, the workers' warnings are not read
                    self._on_message(message)
        elif kind == "request":
            answer = details[0] + self.on_request(details[1])
            with contextlib.suppress(OSError):
                self._channels[index].send(answer)
        elif kind == "warning":
            self._warn(*details)
        elif kind == "log":
            logging.root.handle(logging.makeLogRecord(details[0]))

    def _read_supervisor(self) -> None:
        try:
            self._on_process_event(*self._supervisor.receive()[0])
        except EOFError:
            self._selector.unregister(self._supervisor)
            if len(self._done) < len(self._specs):
                raise WorkerError(
                    "The process that watches the workers was killed, perhaps for lack of memory."
                ) from None
            self._exited.update(self._pids)

    def _on_process_event(self, kind: str, index: int, number: int) -> None:
        if kind == "started":
            self._pids[index] = number
            return
        channel = self._channels[index]
        while channel.fileno() in self._selector.get_map() and channel.poll(0):  # read what it sent before it exited
            self._read_worker(index)
        self._exited.add(index)
        self._done.add(index)
        if index not in self._reported:
            self._fail(Failure.of_death(self._specs[index].info.rank, number))

    def _fail(self, failure: Failure) -> None:
        self.failures.append(failure)
        self._failed_at = self._failed_at or time.monotonic()
        if CollectiveError not in failure.kinds:  # the others will diagnose a broken collective themselves
            for channel in self._channels:
                with contextlib.suppress(OSError):
                    channel.send(f"rank {failure.rank} has failed.")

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
