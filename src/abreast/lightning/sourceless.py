"""An outline of a function that has no source, as after `exec`, made from its bytecode for the Reader."""

from __future__ import annotations

import ast
import dis
import functools
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any

VARYING = {"batch_idx", "current_epoch", "global_step", "global_rank", "is_global_zero", "is_last_batch", "training"}
"""A condition on these alone may hold at some time."""
LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")


def _steps(code: CodeType) -> Iterator[tuple[str, Any]]:
    for step in dis.get_instructions(code):
        if "_FAST" in step.opname and isinstance(step.argval, tuple):  # from Python 3.13, as in STORE_FAST_LOAD_FAST
            yield from zip(re.findall("(?:LOAD|STORE)_FAST", step.opname), step.argval, strict=True)
        elif step.opname != "EXTENDED_ARG":
            yield step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), step.argval


def _identifier(name: str) -> str:
    """The compiler and pytest give their own variables names such as ".0" and "@py_assert1"."""
    return re.sub(r"\W", "_", name)


@functools.lru_cache(maxsize=256)
def outline(code: CodeType) -> ast.AST:
    """A function that only names and assigns what this one does, such as `self.trainer.profiler`.

    It ends at the first condition that may guard what follows, and is empty if an error may be caught.
    """
    kinds = [kind for kind, _ in _steps(code)]
    has_try = "SETUP_FINALLY" in kinds or kinds.count("PUSH_EXC_INFO") > kinds.count("WITH_EXCEPT_START")
    lines: list[str] = []
    start, is_open = 0, False  # where the statement began, and whether the last line's value is on top of the stack
    for place, (kind, value) in () if has_try or "suppress" in code.co_names else enumerate(_steps(code)):
        name = _identifier(str(value))
        branches = "_IF_" in kind and "WITH_EXCEPT_START" not in kinds[place - 2 : place]
        if kind.startswith(LOADS):
            lines.append(name)
        elif kind in ("LOAD_ATTR", "STORE_ATTR") and is_open:
            lines[-1] += f".{name}" if kind == "LOAD_ATTR" else f".{name} = ..."
        elif kind in ("STORE_FAST", "STORE_DEREF"):
            lines.append(f"{name} = {lines.pop() if is_open else '...'}")
        elif branches and not {line.rpartition(".")[2] for line in lines[start:] or [""]} <= VARYING:
            break
        start = len(lines) if kind.startswith(("STORE_", "POP_")) else start
        is_open = kind.startswith(LOADS) or (is_open and kind == "LOAD_ATTR")
    parameters = ", ".join(map(_identifier, code.co_varnames[: code.co_argcount]))
    return ast.parse(f"def _({parameters}): {'; '.join([*lines, 'return ...'])}").body[0]
