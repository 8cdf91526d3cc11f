"""Finding and naming the part of an object that cannot be sent to another process."""

from __future__ import annotations

import contextlib
import functools
import io
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import cloudpickle
import torch

from abreast import _torch
from abreast.errors import SetupError
from abreast.launcher.serialization import carrier, reducers
from abreast.launcher.serialization.variables import REMEDY


def serialization_error(key: str, value: Any, error: Exception) -> SetupError:
    if isinstance(error.__cause__ or error, RecursionError):
        return SetupError(f"{key} cannot be sent to another process: it is nested too deeply. Flatten it.")
    if key == carrier.KEY:
        return SetupError(str(error) if isinstance(error, SetupError) else f"{key} cannot be sent: {error}. {REMEDY}")
    path, seen = key, {id(value)}
    while found := next(((s, v) for s, v in _members(value) if id(v) not in seen and _fails(v, seen)), None):
        path, value = path + found[0], found[1]
        seen.add(id(value))
        if _torch.is_loader_iterator(value):
            return SetupError(
                f"{path} is a DataLoader's running iterator, which cannot be sent to another process. Use a plain "
                "DataLoader, where persistent_workers=True keeps the workers between epochs, or start the script with "
                "`abreast run`, where each process makes its own loader."
            )
    return SetupError(
        f"{path} (of type {type(value).__name__}) cannot be sent to another process: {error}. Create it where it is "
        "used, leave it out in __getstate__, give the Trainer a function that builds the model, or start the script "
        "with `abreast run`, which sends nothing."
    )


def _fails(value: Any, outer: set[int]) -> bool:
    """Whether pickling fails even without the objects that hold `value`, and without any tensor's bytes."""

    class Probe(cloudpickle.Pickler):
        def persistent_id(self, obj: Any) -> int | None:
            return 0 if id(obj) in outer or isinstance(obj, torch.storage.TypedStorage) else None

        def reducer_override(self, obj: Any) -> Any:
            return reducers.reduction(obj) or super().reducer_override(obj)

    try:
        Probe(io.BytesIO(), protocol=5, buffer_callback=lambda _: False).dump(value)
    except Exception:
        return True
    return False


def names_used(function: Callable[..., Any]) -> set[str]:
    """The names that a function and those nested in it look up, globals among them."""
    names: set[str] = set()
    codes = [function.__code__]
    for code in codes:
        names.update(code.co_names)
        codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return names


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    """What `value` refers to, each with the text that extends its path in the message."""
    if isinstance(value, types.FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                yield f"'s variable {name}", cell.cell_contents
        yield from (
            (f"'s global {n}", value.__globals__[n]) for n in sorted(names_used(value) & value.__globals__.keys())
        )
        yield from (("'s default argument", default) for default in value.__defaults__ or ())
    elif isinstance(value, (types.MethodType, functools.partial)):
        yield from ((f".{n}", getattr(value, n, None)) for n in ("__self__", "__func__", "func", "args", "keywords"))
    elif isinstance(value, Mapping):
        yield from ((f"[{name!r}]", item) for name, item in value.items())
    elif isinstance(value, (list, tuple)):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif not isinstance(value, (types.ModuleType, io.IOBase)):
        children = dict(value.named_children()) if isinstance(value, torch.nn.Module) else {}
        yield from ((f".{name}", item) for name, item in {**children, **getattr(value, "__dict__", {})}.items())
        yield from [("'s class", type(value))] if not isinstance(value, type) else []
