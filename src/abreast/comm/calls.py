"""A collective call's signature: the digest that ranks compare, and the text for error messages."""

from __future__ import annotations

import functools
import hashlib
import os
import sysconfig
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch

# (name, options as (key, value) pairs, tensors as (path, dtype, shape)). Plain tuples, since every call makes one.
Signature = tuple[str, tuple[tuple[str, Any], ...], tuple[tuple[str, torch.dtype, tuple[int, ...]], ...]]

_COMM = os.path.dirname(__file__) + os.sep
_ABREAST = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STDLIB = sysconfig.get_path("stdlib") + os.sep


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
    while frame is not None:
        file = frame.f_code.co_filename
        place = f"{file}:{frame.f_lineno} in {frame.f_code.co_name}"
        standard = file.startswith((_STDLIB, "<frozen")) and "-packages" not in file
        if file.startswith(_ABREAST):
            internal = internal or ("" if file.startswith(_COMM) else place)
        elif not standard and not file.startswith(_TORCH) and not (internal and file == "<string>"):
            return place
        frame = frame.f_back
    return internal


def format_stack(frame: FrameType | None) -> str:
    return "".join(traceback.format_stack(frame, limit=12)).rstrip() if frame else ""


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
