"""Runs a group's collectives in order, blocking or in the background, and records them for the watchdog."""

from __future__ import annotations

import inspect
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Generic, NoReturn, Protocol, TypeVar

import torch
from torch import Tensor

from abreast.comm.calls import Signature, by_rank, call_site, describe
from abreast.comm.clock import Stopwatch
from abreast.comm.nccl import NcclGroup
from abreast.comm.objects import gather_bytes
from abreast.comm.transport import TICK, Lost, Mismatch, Transport
from abreast.errors import AbreastWarning, CollectiveError

T = TypeVar("T")
Call = tuple["Channel", int, Signature]
"""A channel, the call's sequence number on it (equal on all ranks), and the call's signature."""

DIAGNOSIS_SECONDS = 2.0
"""How long a failing call waits for the watchdog to find the cause."""


class Monitor(Protocol):
    """What a rank needs from its watchdog."""

    store: torch.distributed.Store | None

    def announce(self, member: Member) -> None: ...
    def leave(self, timeout: float) -> None: ...
    def drop(self, member: Member) -> None: ...
    def check_link(self, member: Member, call: Call, waited: float) -> None: ...
    def explain_stall(self, member: Member, seconds: float, repeat: int) -> Future[str]: ...
    def claim(self, key: str, text: str) -> Future[str]: ...


class Member:
    """One rank's state, shared by its world and all its groups. The watchdog reads it from another thread."""

    def __init__(self, rank: int, timeout: float, first_on_node: bool = True) -> None:
        self.rank, self.timeout, self.first_on_node = rank, timeout, first_on_node
        self.pieces = 0
        """The number of pieces begun, in training or evaluation."""
        self.stalled = 0.0
        """The seconds since this rank last made progress, while that is watched."""
        self.thread: int | None = None
        self.issued: dict[str, int] = {}
        """The number of calls so far, by channel name."""
        self.waiting: Call | None = None
        self.queued: dict[NcclGroup, Call] = {}
        """The last call enqueued on each NCCL group."""
        self.aborted = False
        """Whether NCCL calls were aborted, which makes their results invalid."""
        self.finished = 0
        """The number of jobs finished. A reused worker finishes several."""
        self.ending = "has finished"
        self.failure: str | None = None
        self.report: tuple[Call, str] | None = None
        """The watchdog's latest diagnosis of a long wait."""
        self.warning: str | None = None
        self.warned: set[object] = set()
        self.tape: Tape | None = None
        self.watchdog: Monitor | None = None
        self.channels: list[weakref.ref[Channel]] = []
        self.siblings: Sequence[Member] = ()
        """The ranks that are threads of this process."""
        self.turns: Channel | None = None
        """The channel on which the siblings take turns."""

    def fail(self, message: str) -> None:
        self.failure = self.failure or message

    def fail_in_call(self, call: Call, why: str, otherwise: str) -> None:
        """Records a failure with the watchdog's report on `call`, or with `otherwise` if there is none."""
        report = self.report
        found = report[1] if report and report[0] is call else otherwise
        self.fail(f"rank {self.rank} {why} in {describe(call[2])}.\n{found}")

    def timeout_reason(self) -> str:
        return f"reached the timeout of {self.timeout:g} s (raise `timeout` if such a wait is normal)"

    def pending_on_device(self) -> Call | None:
        """A NCCL call that is still running on the device, if any."""
        return next((call for nccl, call in list(self.queued.items()) if nccl.is_busy()), None)

    def transports(self) -> list[Transport]:
        return [channel.transport for ref in self.channels if (channel := ref())]


class Tape:
    """A context that records the collectives of one micro-batch's forward and backward.

    A rank without data (`present=False`) joins those collectives but contributes nothing to them.
    """

    __slots__ = ("_member", "_outer", "normalised", "present", "used", "zeros")

    def __init__(self, member: Member, present: bool) -> None:
        self._member, self.present, self.used = member, present, False
        self.normalised = False
        """Whether a synchronised BatchNorm took batch statistics. On one rank it needs no collective for that."""
        self.zeros: list[Tensor] = []

    def __enter__(self) -> Tape:
        self._outer, self._member.tape = self._member.tape, self
        return self

    def __exit__(self, *error: object) -> None:
        self._member.tape = self._outer

    def anchor(self) -> Tensor | None:
        """A zero to add to the loss, so that backward reaches every differentiable collective. None if none ran."""
        return sum(self.zeros[1:], self.zeros[0]) if self.zeros else None


class Handle(Generic[T]):
    """An asynchronous collective in progress."""

    def __init__(self, finish: Callable[[], T]) -> None:
        self._finish: Callable[[], T] | None = finish

    def wait(self) -> T:
        """Blocks until the collective has completed, and returns its result."""
        if self._finish is not None:
            self._result, self._finish = self._finish(), None
        return self._result


class Channel:
    """An ordered sequence of calls on one transport. `ranks` are the group's global ranks."""

    def __init__(self, transport: Transport, member: Member, name: str, ranks: Sequence[int]) -> None:
        self.transport, self.member, self.name, self.ranks = transport, member, name, ranks
        self.on_mismatch: Callable[[], None] = lambda: None
        self._background: tuple[Call, threading.Thread] | None = None
        self._running: Call | None = None
        self._blocked: tuple[Call | None, Stopwatch] = (None, Stopwatch())
        member.issued[name] = 0
        member.channels.append(weakref.ref(self))
        transport.tick = self._tick
        transport.set_timeout(member.timeout)

    def issue(self, signature: Signature) -> Call:
        """Gives the next call its sequence number. Raises if the world is broken."""
        member = self.member
        if member.failure:
            raise CollectiveError(member.failure)
        member.thread = threading.get_ident()
        member.issued[self.name] = number = member.issued[self.name] + 1
        return self, number, signature

    def call(self, signature: Signature, work: Callable[..., T], *args: Any) -> T:
        """Runs `work(*args)` as the next call, after any background calls."""
        if self._background:
            self._join(*self._background)
            self._background = None
        return self.block(self.issue(signature), work, *args)

    def block(self, call: Call, work: Callable[..., T], *args: Any) -> T:
        """Runs `work(*args)` for a call that has been issued, and marks this rank as waiting in it."""
        self.member.waiting = call
        try:
            return self._run(call, "", work, args)
        finally:
            self.member.waiting = None

    def start(self, signature: Signature, device: torch.device, work: Callable[[], T]) -> Callable[[], T]:
        """Runs `work` on a thread, after the earlier calls. Returns a function that waits for its result."""
        if not self.transport.background:
            result = self.call(signature, work)
            return lambda: result
        call, site = self.issue(signature), call_site(inspect.currentframe())
        previous = self._background and self._background[1]
        stream = torch.accelerator.current_stream(device) if device.type in ("cuda", "xpu") else None
        future: Future[T] = Future()

        def run() -> None:
            try:
                if previous:
                    previous.join()
                if self.member.failure:
                    raise CollectiveError(self.member.failure)
                if stream is not None:
                    torch.accelerator.set_stream(stream)
                future.set_result(self._run(call, site, work, ()))
            except BaseException as error:
                future.set_exception(error)

        def finish() -> T:
            self._join(call, thread)
            return future.result()

        thread = threading.Thread(target=run, name="abreast-collective", daemon=True)
        thread.start()
        self._background = call, thread
        return finish

    def _join(self, call: Call, thread: threading.Thread) -> None:
        self.member.waiting = call
        try:
            thread.join()
        finally:
            self.member.waiting = None

    def _run(self, call: Call, site: str, work: Callable[..., T], args: tuple[Any, ...]) -> T:
        self._running = call
        if self.transport.nccl is not None:
            self.member.queued[self.transport.nccl] = call
        try:
            try:
                if not torch.is_autocast_enabled("cpu"):
                    return work(*args)
                with torch.autocast("cpu", enabled=False):  # under it, cat fails on the other half dtype
                    return work(*args)
            except Mismatch:
                disagreement = self._describe_mismatch(call, site)
                self.on_mismatch()
        except Lost as error:
            self._give_up(call, f"lost touch with another rank ({error})", DIAGNOSIS_SECONDS)
        except BaseException as error:
            # The other ranks are still inside this call, so later calls would be mismatched.
            self.member.fail(f"rank {self.member.rank} left {describe(call[2])} with {error!r}.")
            raise
        raise CollectiveError(disagreement)

    def _describe_mismatch(self, call: Call, site: str) -> str:
        """Gathers each rank's call and call site into an error message."""
        mine = f"{describe(call[2])} at {site or call_site(inspect.currentframe())}"
        lines = gather_bytes(self.transport, 0, mine.encode(errors="replace"))
        return (
            "The ranks disagree about a collective call:\n"
            + by_rank({rank: bytes(line).decode() for rank, line in zip(self.ranks, lines, strict=True)})
            + "\nAll ranks must make the same calls in the same order, with the same options, dtypes and shapes"
            " (only the length along `dim` may differ, in all_gather and all_to_all)."
        )

    def _tick(self) -> None:
        """Called by a blocked transport: raises on failure or timeout, and emits the watchdog's warning."""
        member, call = self.member, self._running
        if member.failure:
            raise CollectiveError(member.failure)
        if call is None:
            return
        if self._blocked[0] is not call:
            self._blocked = call, Stopwatch(TICK)
        waited = self._blocked[1].read()
        if member.watchdog:
            member.watchdog.check_link(member, call, waited)
        if member.warning:
            text, member.warning = member.warning, None
            warnings.warn(text, AbreastWarning, stacklevel=1)
        if waited > member.timeout - TICK:
            explained = member.timeout > DIAGNOSIS_SECONDS or (member.report and member.report[0] is call)
            self._give_up(call, member.timeout_reason(), 0.0 if explained else DIAGNOSIS_SECONDS)

    def _give_up(self, call: Call, why: str, grace: float) -> NoReturn:
        """Raises, after giving the watchdog `grace` seconds to find a better explanation."""
        member = self.member
        deadline = time.monotonic() + (grace if member.watchdog else 0.0)
        earlier = member.report
        while not member.failure and member.report is earlier and time.monotonic() < deadline:
            time.sleep(0.02)
        member.fail_in_call(call, why, f"It was called at {call_site(inspect.currentframe())}.")
        raise CollectiveError(member.failure) from None
