"""Running calls on a transport in order, now or in the background, and noting them for the watchdog."""

from __future__ import annotations

import inspect
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, NoReturn, Protocol, TypeVar

import torch
from torch import Tensor

from abreast.comm.calls import Signature, by_rank, describe, site_of
from abreast.comm.nccl import Nccl
from abreast.comm.objects import gather_bytes
from abreast.comm.transport import TICK, Lost, Mismatch, Transport
from abreast.errors import AbreastWarning, CollectiveError

T = TypeVar("T")
Call = tuple["Channel", int, Signature]
"""The number counts the channel's calls, so all ranks give the same call the same number."""

EXPLAIN_WITHIN = 2.0


class Monitor(Protocol):
    """What a rank needs from its watchdog."""

    store: torch.distributed.Store | None

    def announce(self, member: Member) -> None: ...
    def leave(self, patience: float) -> None: ...
    def drop(self, member: Member) -> None: ...


class Member:
    """One rank of a job: what all its groups share. The watchdog reads it from another thread."""

    def __init__(self, rank: int, timeout: float) -> None:
        self.rank, self.timeout = rank, timeout
        self.thread: int | None = None
        self.issued: dict[str, int] = {}
        self.waiting: Call | None = None
        self.queued: dict[Nccl, Call] = {}
        """The last call that each NCCL group left to the device."""
        self.aborted = False
        """Whether calls on the device were cut short, so that their results are wrong."""
        self.finished = 0
        """A count, because a worker that is kept warm finishes many jobs."""
        self.ending = "has finished"
        self.failure: str | None = None
        self.report: tuple[Call, str] | None = None
        """What the watchdog last found out about a long wait."""
        self.warning: str | None = None
        self.warned: set[object] = set()
        self.tape: Tape | None = None
        self.watchdog: Monitor | None = None
        self.channels: list[weakref.ref[Channel]] = []
        self.turns: Channel | None = None
        self.siblings: Sequence[Member] = ()

    def fail(self, message: str) -> None:
        self.failure = self.failure or message

    def fail_in(self, call: Call, why: str, otherwise: str) -> None:
        """Fails with the watchdog's report on the call, or `otherwise` if there is none."""
        report = self.report
        found = report[1] if report and report[0] is call else otherwise
        self.fail(f"rank {self.rank} {why} in {describe(call[2])}.\n{found}")

    def timed_out(self) -> str:
        return f"reached the timeout of {self.timeout:g} s (raise `timeout` if such a wait is normal)"

    def unfinished(self) -> Call | None:
        """A call that the device has not finished."""
        return next((call for nccl, call in list(self.queued.items()) if nccl.is_busy()), None)

    def transports(self) -> list[Transport]:
        return [channel.transport for ref in self.channels if (channel := ref())]


class Tape:
    """A context that records the collectives of one micro-batch's forward and backward.

    A rank without data (`present=False`) joins those collectives but contributes nothing to them.
    """

    __slots__ = ("_member", "_outer", "present", "used", "zeros")

    def __init__(self, member: Member, present: bool) -> None:
        self._member, self.present, self.used = member, present, False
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
    """A collective under way."""

    def __init__(self, finish: Callable[[], T]) -> None:
        self._finish: Callable[[], T] | None = finish

    def wait(self) -> T:
        """Blocks until the result is there, and returns it."""
        if self._finish is not None:
            self._result, self._finish = self._finish(), None
        return self._result


class Channel:
    """One ordered stream of calls among `ranks`, which are numbered as in the whole job."""

    def __init__(self, transport: Transport, member: Member, name: str, ranks: Sequence[int]) -> None:
        self.transport, self.member, self.name, self.ranks = transport, member, name, ranks
        self.on_mismatch: Callable[[], None] = lambda: None
        self._background: tuple[Call, threading.Thread] | None = None
        self._running: Call | None = None
        self._blocked: tuple[Call | None, float] = (None, 0.0)
        member.issued[name] = 0
        member.channels.append(weakref.ref(self))
        transport.tick = self._tick
        transport.set_timeout(member.timeout)

    def issue(self, signature: Signature) -> Call:
        member = self.member
        if member.failure:
            raise CollectiveError(member.failure)
        member.thread = threading.get_ident()
        member.issued[self.name] = number = member.issued[self.name] + 1
        return self, number, signature

    def call(self, signature: Signature, work: Callable[..., T], *args: Any) -> T:
        if self._background:
            self._join(*self._background)
            self._background = None
        return self.block(self.issue(signature), work, *args)

    def block(self, call: Call, work: Callable[..., T], *args: Any) -> T:
        self.member.waiting = call
        try:
            return self._run(call, "", work, args)
        finally:
            self.member.waiting = None

    def start(self, signature: Signature, device: torch.device, work: Callable[[], T]) -> Callable[[], T]:
        """Runs `work` on a thread, after the calls before it. Returns a function that waits for its result."""
        if not self.transport.background:
            result = self.call(signature, work)
            return lambda: result
        call, site = self.issue(signature), site_of(inspect.currentframe())
        before = self._background and self._background[1]
        stream = torch.accelerator.current_stream(device) if device.type in ("cuda", "xpu") else None
        outcome: dict[str, Any] = {}

        def run() -> None:
            try:
                if before:
                    before.join()
                if self.member.failure:
                    raise CollectiveError(self.member.failure)
                if stream is not None:
                    torch.accelerator.set_stream(stream)
                outcome["result"] = self._run(call, site, work, ())
            except BaseException as error:
                outcome["error"] = error

        def finish() -> T:
            self._join(call, thread)
            if "error" in outcome:
                raise outcome["error"]
            return outcome["result"]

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
                with torch.autocast("cpu", enabled=False):  # there, joining tensors of the other half dtype fails
                    return work(*args)
            except Mismatch:
                disagreement = self._compare(call, site)
                self.on_mismatch()
        except Lost as error:
            self._give_up(call, f"lost touch with another rank ({error})", EXPLAIN_WITHIN)
        except BaseException as error:
            # The others are somewhere inside this call, so later calls would pair up wrongly.
            self.member.fail(f"rank {self.member.rank} left {describe(call[2])} with {error!r}.")
            raise
        raise CollectiveError(disagreement)

    def _compare(self, call: Call, site: str) -> str:
        mine = f"{describe(call[2])} at {site or site_of(inspect.currentframe())}"
        lines = gather_bytes(self.transport, 0, mine.encode(errors="replace"))
        return (
            "The ranks disagree about a collective call:\n"
            + by_rank({rank: bytes(line).decode() for rank, line in zip(self.ranks, lines, strict=True)})
            + "\nAll ranks must make the same calls in the same order, with the same options, dtypes and shapes"
            " (only the length along `dim` may differ, in all_gather and all_to_all)."
        )

    def _tick(self) -> None:
        member, call = self.member, self._running
        if member.failure:
            raise CollectiveError(member.failure)
        if call is None:
            return
        if self._blocked[0] is not call:
            self._blocked = call, time.monotonic() - TICK
        if member.warning:
            text, member.warning = member.warning, None
            warnings.warn(text, AbreastWarning, stacklevel=1)
        if time.monotonic() - self._blocked[1] > member.timeout - TICK:
            explained = member.timeout > EXPLAIN_WITHIN or (member.report and member.report[0] is call)
            self._give_up(call, member.timed_out(), 0.0 if explained else EXPLAIN_WITHIN)

    def _give_up(self, call: Call, why: str, patience: float) -> NoReturn:
        """Raises, after giving the watchdog `patience` seconds to find a better explanation."""
        member = self.member
        deadline = time.monotonic() + (patience if member.watchdog else 0.0)
        earlier = member.report
        while not member.failure and member.report is earlier and time.monotonic() < deadline:
            time.sleep(0.02)
        member.fail_in(call, why, f"It was called at {site_of(inspect.currentframe())}.")
        raise CollectiveError(member.failure) from None
