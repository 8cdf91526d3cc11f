"""A collective call's signature: the digest that ranks compare, and the text for error messages."""

from __future__ import annotations

import functools
import gc
import hashlib
import linecache
import operator
import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from types import FrameType
from typing import Any

import torch

# (name, options as (key, value) pairs, tensors as (path, dtype, shape)). Plain tuples, since every call makes one.
Signature = tuple[str, tuple[tuple[str, Any], ...], tuple[tuple[str, torch.dtype, tuple[int, ...]], ...]]

_COMM = os.path.dirname(__file__) + os.sep
_ABREAST = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STDLIB = sysconfig.get_path("stdlib") + os.sep
_RAW = tuple(
    os.path.join(_TORCH, "distributed", name)
    for name in ("distributed_c10d.py", "rendezvous.py", "_functional_collectives.py")
)
_SAVING = ("abreast.checkpoint.", "abreast.emergency.")
_DEBUGGERS = ("bdb", "pdb", "pydevd", "_pydevd_bundle", "debugpy", "pudb")


def describe(signature: Signature) -> str:
    name, options, specs = signature
    tensors = [
        f"{path}{': ' if path else ''}{str(dtype).removeprefix('torch.')} of shape {tuple(shape)}"
        for path, dtype, shape in specs
    ]
    return f"{name}({', '.join(tensors + [f'{key}={value!r}' for key, value in options])})"


@functools.lru_cache(maxsize=4096)
def digest_of(signature: Signature) -> int:
    return int.from_bytes(hashlib.blake2b(describe(signature).encode(), digest_size=7).digest(), "little")


def call_site(frame: FrameType | None) -> str:
    """The innermost line of user code in the stack, or else the innermost line of abreast outside this package."""
    internal = ""
    for each in outwards(frame):
        file = each.f_code.co_filename
        place = f"{file}:{each.f_lineno} in {each.f_code.co_name}"
        standard = file.startswith((_STDLIB, "<frozen")) and "-packages" not in file
        if file.startswith(_ABREAST):
            internal = internal or ("" if file.startswith(_COMM) else place)
        elif not standard and not file.startswith(_TORCH) and not (internal and file == "<string>"):
            return place
    return internal


def _uncollected(read: Callable[[], Any]) -> Any:
    """Reads from another thread's stack, with no garbage collection meanwhile.

    Python 3.11 may collect in the middle of such a read. Freeing a tensor then lets that thread return from the frame,
    and the process crashes. `map` runs no bytecode between the calls, so no other thread finds the collector off.
    """
    if sys.version_info >= (3, 11) and sys.version_info < (3, 12) and gc.isenabled():
        try:
            return list(map(operator.call, (gc.disable, read, gc.enable)))[1]
        except BaseException:
            gc.enable()
            raise
    return read()


def read_frame(frame: FrameType, attribute: str) -> Any:
    """For `f_back` and `f_locals`, which make new objects."""
    return _uncollected(functools.partial(getattr, frame, attribute))


def frame_of(thread: int | None) -> FrameType | None:
    """The table is not kept: with the caller's own frame it is a cycle, which keeps other threads' tensors alive."""
    return _uncollected(sys._current_frames).get(thread or 0)  # noqa: SLF001 (documented)


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = read_frame(frame, "f_back")


def is_saving() -> bool:
    """Whether any thread is in the code that writes checkpoints, or that prepares one after a failure."""
    frames = (each for thread in threading.enumerate() for each in outwards(frame_of(thread.ident)))
    return any(str(each.f_globals.get("__name__")).startswith(_SAVING) for each in frames)


def entry_point(frame: FrameType | None) -> object:
    """The innermost line of abreast in the stack, with the function that it called."""
    called = None
    for each in outwards(frame):
        if each.f_code.co_filename.startswith(_ABREAST):
            return each.f_code, each.f_lineno, called
        called = each.f_code
    return called


def raw_call(frame: FrameType | None) -> str:
    """The call of torch.distributed that the stack ends in, or ""."""
    if frame is None or not torch.distributed.is_available():
        return ""
    if frame.f_code.co_filename in _RAW:
        names = [each.f_code.co_name for each in outwards(frame) if each.f_code.co_filename in _RAW]
        return f"torch.distributed.{names[-1]}"
    file = frame.f_code.co_filename
    if torch.distributed.is_initialized() and not file.startswith((_ABREAST, _STDLIB)):
        # An asynchronous call's `wait` is native and has no frame, unlike that of an Event or a process.
        line = linecache.getline(file, frame.f_lineno or 0)
        return "wait() of an asynchronous call" if ".wait()" in line and "os.wait()" not in line else ""
    return ""


def seen_before(frame: FrameType) -> bool:
    """Whether this very call of torch.distributed was passed here before, and not just one like it.

    A reference to the frame would keep its tensors alive, so it is marked with a flag that only a tracer reads.
    """
    if frame.f_code.co_filename not in _RAW:
        return True
    seen, frame.f_trace_lines = not frame.f_trace_lines, False
    return seen


def in_debugger(frame: FrameType | None) -> bool:
    """Whether the stack ends at a debugger's prompt. A debugger that only runs the script is further out."""
    for each in outwards(frame):
        if each.f_code.co_filename.startswith(_ABREAST):
            break
        if str(each.f_globals.get("__name__")).partition(".")[0] in _DEBUGGERS:
            return True
    return False


def format_stack(frame: FrameType | None) -> str:
    """The innermost calls, without those that carry out a collective."""
    inside = list(takewhile(lambda each: each.f_code.co_filename.startswith(_COMM), outwards(frame)))
    frame = inside[-1] if inside else frame
    stack = traceback.StackSummary.extract(((each, each.f_lineno) for each in outwards(frame)), limit=12)
    stack.reverse()
    return "".join(stack.format()).rstrip()


def format_ranks(ranks: Sequence[int]) -> str:
    names = [f"rank {rank}" for rank in ranks[:8]]
    return ", ".join(names) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")


def by_rank(lines: dict[int, str]) -> str:
    """One line per rank. Above eight ranks, equal lines are merged."""
    if len(lines) <= 8:
        return "\n".join(f"  rank {rank}: {line}" for rank, line in lines.items())
    alike: dict[str, list[int]] = {}
    for rank, line in lines.items():
        alike.setdefault(line, []).append(rank)
    return "\n".join(f"  {format_ranks(ranks)}: {line}" for line, ranks in alike.items())
