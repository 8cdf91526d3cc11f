"""A variable outside the objects of a call, such as a global or a class attribute, and how a worker takes it over."""

from __future__ import annotations

import threading
import types
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from abreast.errors import AbreastWarning, SetupError
from abreast.launcher.serialization import functions
from abreast.launcher.serialization.decorated import Kept
from abreast.launcher.serialization.origins import cell_values, has_users_code, is_users, namespace, signature

MISSING = object()
REMEDY = (
    "Make it where it is used, make it in a function that builds the model (which each worker calls), or start the "
    "script with `abreast run`, which sends nothing."
)


class Unsent(NamedTuple):
    """Stands for a value that stays in the caller. The worker keeps its own, if its import has made one like it."""

    label: str
    signature: Any
    reason: str
    otherwise: str
    """What the worker does if it has none like it: "refuse", "warn", "keep" what it has, or "delete" that."""
    members: dict[Any, Any] | None = None
    """Of a container or an object, which goes member by member."""


class Variable(NamedTuple):
    owner: Any
    """A module, a class, a function or a dict."""
    name: Any
    value: Any


class Names(NamedTuple):
    """All that a class has, for the worker to delete the methods that the caller has deleted."""

    owner: type
    names: list[str]


def take_over(batch: list[Variable | Names | Kept]) -> None:
    for each in batch:
        if isinstance(each, Kept):
            each.restore()
        elif isinstance(each, Names):
            for name in namespace(each.owner).keys() - each.names:
                if has_users_code(namespace(each.owner)[name]):
                    delattr(each.owner, name)
        elif not _is_the_librarys(each.owner):
            _assign(*each)


def _is_the_librarys(owner: Any) -> bool:
    """What a library's decorator keeps in its closure belongs to one process."""
    if type(owner) is not types.FunctionType or owner in functions.made:
        return False
    return not is_users(owner.__globals__.get("__name__"))


def _assign(owner: Any, name: Any, value: Any) -> None:
    fresh = _get(owner, name)
    if (value := _merged(fresh, value)) is fresh:
        return
    if issubclass(type(owner), type):
        try:
            type.__setattr__(owner, name, value)  # a metaclass may forbid it, or take it for a new field
        except TypeError:  # that metaclass is native
            setattr(owner, name, value)
    elif type(owner) is types.FunctionType:
        target, name = (owner.__closure__[name], "cell_contents") if type(name) is int else (owner, name)  # type: ignore[index]
        setattr(target, name, value)
    elif value is MISSING:
        del _table(owner)[name]
    else:
        _table(owner)[name] = value


def _get(owner: Any, name: Any) -> Any:
    if type(owner) is types.FunctionType:
        return dict(cell_values(owner)).get(name, MISSING) if type(name) is int else getattr(owner, name, MISSING)
    table = _table(owner)
    return dict.get(table, name, MISSING) if isinstance(table, dict) else table.get(name, MISSING)


def _table(owner: Any) -> Any:
    if issubclass(type(owner), threading.local):  # this thread's
        return vars(owner)
    return owner if issubclass(type(owner), dict) else namespace(owner)


def members_of(value: Any) -> Iterator[tuple[Any, Any]]:
    if type(value) is ContextVar:
        return iter([] if (held := value.get(MISSING)) is MISSING else [("value", held)])
    return enumerate(value) if type(value) in (list, tuple) else iter(list(_table(value).items()))


def length(value: Any) -> int:
    return len(value) if type(value) in (list, tuple, dict, set, str, bytes) else 0


def _merged(fresh: Any, sent: Any) -> Any:
    if type(sent) is not Unsent:
        return sent
    if sent.otherwise == "delete":
        return fresh if (signature(fresh), length(fresh)) == sent.signature else MISSING
    if fresh is MISSING or signature(fresh) != sent.signature:
        return _in_place_of(fresh, sent)
    if sent.members is None:
        return fresh
    if type(fresh) is ContextVar:
        if (held := _merged(fresh.get(MISSING), sent.members.get("value", MISSING))) is not MISSING:
            fresh.set(held)
        return fresh
    if type(fresh) in (list, tuple):
        items = (_merged(fresh[index] if index < len(fresh) else MISSING, item) for index, item in sent.members.items())
        kept = [item for item in items if item is not MISSING]
        if type(fresh) is list:
            fresh[:] = kept
        return fresh if type(fresh) is list else tuple(kept)
    for name in _table(fresh).keys() - sent.members.keys():
        del _table(fresh)[name]
    for name, member in sent.members.items():
        _assign(fresh, name, member)
    return fresh


def _in_place_of(fresh: Any, sent: Unsent) -> Any:
    text = f"{sent.label} cannot be sent to another process ({sent.reason}), and importing does not make it again."
    if sent.otherwise == "refuse":
        raise SetupError(f"{text} {REMEDY}")
    if sent.otherwise == "warn":
        warnings.warn(f"{text} The workers run without it. {REMEDY}", AbreastWarning, stacklevel=1)
    return fresh
