"""Noticing code that asks `torch.distributed.is_initialized()` and then does the wrong thing on several ranks.

The ranks' own collectives need no default process group, so most runs have none. Such code then takes its rank for
the only process, and nothing fails.
"""

from __future__ import annotations

import functools
import itertools
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import CodeType, FrameType

import torch
import torch.distributed as dist

from abreast import comm
from abreast.comm.calls import outwards
from abreast.launcher.patching import patched
from abreast.launcher.serialization.origins import is_users
from abreast.output import here

DEPTH = 4
"""How many of the user's frames are looked at. The question is often asked by a helper of a helper."""
_COLLECTIVE = re.compile(r"all_(reduce|gather|to_all)\w*|reduce_scatter\w*|broadcast(_object_list)?|gather_object")
_GUIDE = 'See "Code that asks torch.distributed" in docs/moving-over.md.'
_IS_FALSE = "That is False on these ranks"
_IN_STEP = (
    "For a loss that is divided by a count, divide by the piece's own and return Output(loss, weight=count). For any "
    "other loss that needs the whole batch, return a BatchLoss. Then remove the call."
)


def watching_guards(world: comm.World) -> AbstractContextManager[None]:
    """Inside, the first such question is warned of."""
    return patched(dist, "is_initialized", _watched) if world.size > 1 else nullcontext()


def _watched(is_initialized: Callable[[], bool]) -> Callable[[], bool]:
    @functools.wraps(is_initialized)
    def watched() -> bool:
        answer = is_initialized()
        if not torch.compiler.is_compiling() and (world := comm.current()) is not None and world.size > 1:
            asker = sys._getframe(1)  # noqa: SLF001
            if text := _complaint(asker, answer):
                world.warn(f"{text} {_GUIDE}")
        return answer

    return watched


def _complaint(asker: FrameType, answer: bool) -> str | None:
    in_step = here.position is not None
    if answer and not in_step:
        return None
    if asker.f_code.co_name == "jit_distributed_available" and not answer:
        return _of_torchmetrics(asker)
    frames = list(itertools.islice(itertools.takewhile(_is_users, outwards(asker)), DEPTH))
    names = {name for frame in frames for name in frame.f_code.co_names}
    if "init_process_group" in names:
        return None
    for frame in frames:
        if (name := _collective_in(code := frame.f_code)) and _uses_torch_distributed(frame, name):
            where = f"`{code.co_name}` has a call of {name} that depends on torch.distributed.is_initialized()."
            if answer:
                return (
                    f"{where} In a step it covers only the pieces that run at the same time, with the copy that an "
                    f"idle rank runs, so the result depends on the cut. {_IN_STEP}"
                )
            remedy = _IN_STEP if in_step else "Use the collectives of abreast.world(), which need no such question."
            return f"{where} {_IS_FALSE}, so the call is skipped and each rank keeps its own value. {remedy}"
        if not answer and "get_rank" in names and "save" in code.co_names and "is_main" not in code.co_names:
            return (
                f"`{code.co_name}` saves, and asks torch.distributed.is_initialized(). {_IS_FALSE}, so each "
                "takes itself for rank 0 and may write the same file. Ask abreast.world().is_main."
            )
    return None


def _of_torchmetrics(asker: FrameType) -> str | None:
    """It asks in every `compute`, and goes on to synchronise only if `should_sync`."""
    if asker.f_back is None or not asker.f_back.f_locals.get("should_sync"):
        return None
    return (
        "A torchmetrics metric that is not in the Trainer's `metrics=` was computed on this rank's samples alone, "
        "since torch.distributed.is_initialized() is False on these ranks. Pass it in `metrics=`. If every rank has "
        "given it all the samples, make it with sync_on_compute=False."
    )


def _uses_torch_distributed(frame: FrameType, collective: str) -> bool:
    """A World's collectives have the same names."""
    names, scope = frame.f_code.co_names, frame.f_globals
    imports = collective in scope or any(name.endswith("distributed") for name in names)
    return imports or any(scope.get(name) is dist for name in names)


def _is_users(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return not module.startswith("abreast.") and is_users(module)


@functools.lru_cache(maxsize=1024)
def _collective_in(code: CodeType) -> str | None:
    return next(filter(_COLLECTIVE.fullmatch, code.co_names), None)
