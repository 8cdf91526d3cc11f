"""Optuna's trials and studies stay in the calling process, and the ranks call them there.

A worker gets a proxy in place of a copy. A call that several ranks make at the same point is made once, and all get
its result. That takes no collective, since a script may also call its trial on rank 0 alone. Optuna is never imported
here: if the program has not done that, there is nothing to do.
"""

from __future__ import annotations

import functools
import inspect
import io
import os
import pickle
import sys
import threading
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeGuard

import cloudpickle
from torch import Tensor

from abreast import comm
from abreast.errors import AbreastWarning, SetupError
from abreast.launcher.patching import patched
from abreast.launcher.process_group import job

PATIENCE = 10.0
"""The seconds that a rank which has reported nothing waits for rank 0's `should_prune`, before it asks by itself."""
REMEMBERED = 4096
"""How many results are kept for ranks that have yet to make the same call."""
_COPY = "a copy"

Token = tuple[int, int]
"""The id of the process that owns an object, and the object's."""
_objects: weakref.WeakValueDictionary[Token, Any] = weakref.WeakValueDictionary()
"""In the caller the objects themselves, and in a worker their proxies."""


def is_pruning(error: BaseException | None) -> TypeGuard[Exception]:
    """Whether it is Optuna's TrialPruned, which ends a call and is no fault."""
    return isinstance(error, getattr(sys.modules.get("optuna.exceptions"), "TrialPruned", ()))


def _classes() -> tuple[type, ...]:
    homes = {"Trial": "optuna.trial", "Study": "optuna.study", "BaseStorage": "optuna.storages"}
    return tuple(kind for name, home in homes.items() if (kind := getattr(sys.modules.get(home), name, None)))


class Request(NamedTuple):
    token: Token
    name: str
    arguments: dict[str, Any] | None
    """By the names of the method's parameters. None reads an attribute."""
    rank: int
    """Among the ranks that share this caller."""
    point: int
    """How many collectives the rank has made, which is the same on all ranks at one point of the program."""
    waits: bool = False
    """Whether it only wants the result of a call that another rank has made."""


class Answer(NamedTuple):
    value: Any = None
    error: Exception | None = None

    def get(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


# In the caller


class Dispatcher:
    """Makes the calls of one attempt's ranks. `reports` are those of the earlier attempts, which a restart repeats."""

    def __init__(self, reports: dict[Any, tuple[int, Any]]) -> None:
        self._reports, self._lock = reports, threading.Lock()
        self._made: dict[Any, tuple[Counter[int], list[Answer]]] = {}
        self._kept: list[Any] = []

    def answer_worker(self, message: bytes) -> bytes:
        try:
            return _dumps(self.answer(pickle.loads(message)))
        except Exception as error:
            text = f"A call of Optuna could not be passed between a worker and the calling process: {error!r}"
            return _dumps(Answer(error=SetupError(text)))

    def answer(self, request: Request) -> Answer | None:
        """None if the request waits, and no other rank has made the call yet."""
        token, name, arguments, rank, point, waits = request
        with self._lock:
            if name == "report" and arguments is not None:
                return self._report(request, arguments)
            # An attribute is set to rank 0's value, even if that is a time, say, and each rank has its own.
            sets = name == "set_user_attr" and arguments is not None
            subject = repr(arguments.get("key") if sets and arguments else arguments)
            calls, answers = self._made.setdefault((token, name, subject, point), (Counter(), []))
            if len(self._made) > REMEMBERED:
                del self._made[next(iter(self._made))]
            if calls[rank] == len(answers):
                if waits:
                    return None
                answers.append(self._make(request))
            elif sets and rank == 0:
                self._make(request)
            calls[rank] += 1
            return answers[calls[rank] - 1]

    def _report(self, request: Request, arguments: dict[str, Any]) -> Answer:
        step, value = arguments.get("step"), arguments.get("value")
        rank, first = self._reports.get(key := (request.token, repr(step)), (None, None))
        if rank is None or (rank == request.rank and repr(first) != repr(value)):  # Optuna warns of the latter
            if (answer := self._make(request)).error is None:
                self._reports.setdefault(key, (request.rank, value))
            return answer
        if repr(first) != repr(value):
            warnings.warn(
                "The ranks gave trial.report different values for one step, and Optuna keeps the first that came. "
                "Report a value that all ranks have, such as one of run.logs, or report on rank 0 only.",
                AbreastWarning,
                stacklevel=1,
            )
        return Answer()

    def _make(self, request: Request) -> Answer:
        target = _objects[request.token]
        try:
            value = cloudpickle.dumps(target) if request.name == _COPY else getattr(target, request.name)
            if request.arguments is not None:
                bound = inspect.signature(value).bind_partial()
                bound.arguments.update(request.arguments)
                value = value(*bound.args, **bound.kwargs)
        except Exception as error:
            return Answer(error=error)
        if isinstance(value, _classes()):  # such as the trial of `study.ask()`, which only the ranks hold
            self._kept.append(value)
        return Answer(value)


def reduction(obj: Any) -> tuple[Any, ...] | None:
    """The `__reduce__` value that makes a proxy. What a worker has made itself is sent back as a copy."""
    if job.is_worker or "optuna" not in sys.modules or not issubclass(type(obj), _classes()):
        return None
    _objects[token := (os.getpid(), id(obj))] = obj
    fixed = {name: getattr(obj, name) for name in ("number", "params") if hasattr(type(obj), name)}
    return _rebuild, (token, type(obj), fixed)


def _dumps(value: Any) -> bytes:
    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, obj: Any) -> Any:
            return reduction(obj) or super().reducer_override(obj)

    Pickler(stream := io.BytesIO()).dump(value)
    return stream.getvalue()


# On a rank


class _ThisRank(threading.local):
    reported_at: int | None = None
    dispatcher: Dispatcher | None = None
    """For a rank that is a thread of the caller."""


_this = _ThisRank()


def _call(send: Callable[[Request], Answer | None], token: Token, name: str, arguments: dict[str, Any] | None) -> Any:
    world = comm.current()
    rank, point = (0, 0) if world is None else (world.local_rank, world.member.issued[world.channel.name])
    if name == "report" and arguments is not None:
        _this.reported_at = point
        if isinstance(value := arguments.get("value"), Tensor) and value.numel() == 1:
            arguments["value"] = value.item()  # the caller must not open this rank's device
    # If only rank 0 reports, an answer from before its report would not be the one that it gets.
    waits = name == "should_prune" and rank > 0 and _this.reported_at != point
    deadline = time.monotonic() + PATIENCE
    while (answer := send(Request(token, name, arguments, rank, point, waits and time.monotonic() < deadline))) is None:
        time.sleep(0.005)
    return answer.get()


def _bound(method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(inspect.signature(functools.partial(method, None)).bind(*args, **kwargs).arguments)


def _ask_caller(request: Request) -> Answer | None:
    if job.ask_caller is None:
        raise SetupError(
            f"Optuna's {request.name!r} needs the calling process, which a DataLoader's worker cannot reach. Call it "
            "in the objective, and give the dataset the value."
        )
    return pickle.loads(job.ask_caller(cloudpickle.dumps(request)))


class _Proxy:
    """Mixed into the object's own class, so that `isinstance` holds."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__"):
            return object.__getattribute__(self, name)
        token, kind, fixed = vars(self)["origin"]
        if name == "optimize":  # each rank runs a search of its own, which only a database lets them share
            own = pickle.loads(_call(_ask_caller, token, _COPY, None))
            self.__class__, self.__dict__ = kind, vars(own)
            return own.optimize
        if name in fixed and (name == "number" or job.ask_caller is None):
            return fixed[name]
        if not inspect.isfunction(method := inspect.getattr_static(kind, name, None)):
            return _call(_ask_caller, token, name, None)

        def call(*args: Any, **kwargs: Any) -> Any:
            arguments = _bound(method, args, kwargs)
            if not name.startswith("suggest_"):
                return _call(_ask_caller, token, name, arguments)
            if job.ask_caller is not None or arguments["name"] not in fixed["params"]:
                fixed["params"][arguments["name"]] = _call(_ask_caller, token, name, arguments)
            return fixed["params"][arguments["name"]]

        return call

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _rebuild, vars(self)["origin"]


@functools.cache
def _proxy_class(kind: type) -> type:
    return type(kind)(kind.__name__, (_Proxy, kind), {"__module__": __name__})


def _rebuild(token: Token, kind: type, fixed: dict[str, Any]) -> Any:
    if (found := _objects.get(token)) is None:
        proxy: Any = object.__new__(_proxy_class(kind))
        proxy.origin = token, kind, fixed
        _objects[token] = found = proxy
    return found


# Ranks that are threads


@contextmanager
def shared_by_threads() -> Iterator[Dispatcher]:
    """Inside, trials and studies are not copied, and the calls of threads that are `dispatching` are made once.

    Threads hold the objects themselves, in closures and globals too, so only the classes can tell of their calls.
    """
    with ExitStack() as stack:
        for kind in _classes()[:2]:
            stack.enter_context(patched(kind, "__deepcopy__", lambda _: lambda self, memo: self))
            for name, method in list(vars(kind).items()):
                if inspect.isfunction(method) and not name.startswith("_") and name != "optimize":
                    stack.enter_context(patched(kind, name, _dispatched))
        yield Dispatcher({})


@contextmanager
def dispatching(dispatcher: Dispatcher | None) -> Iterator[None]:
    before, _this.dispatcher = _this.dispatcher, dispatcher
    try:
        yield
    finally:
        _this.dispatcher = before


def _dispatched(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (dispatcher := _this.dispatcher) is None:
            return method(self, *args, **kwargs)
        _objects[token := (os.getpid(), id(self))] = self
        with dispatching(None):  # for the calls that Optuna makes meanwhile
            if method.__name__ == "stop":  # Optuna takes it only from the objective's thread, which is rank 0
                world = comm.current()
                return None if world and world.local_rank else method(self)
            return _call(dispatcher.answer, token, method.__name__, _bound(method, args, kwargs))

    return call
