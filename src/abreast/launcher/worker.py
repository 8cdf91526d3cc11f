"""The life of a worker process, from the fork to its last message."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import gc
import logging
import logging.handlers
import multiprocessing.context
import multiprocessing.reduction
import os
import queue
import shutil
import signal
import sys
import tempfile
import threading
import types
import warnings
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import cloudpickle
import torch
import torch.distributed as dist

from abreast import comm
from abreast.launcher import early_errors, process_group, rendezvous, serialization, settings, signals, warm_start
from abreast.launcher.backend import RankCall, backend_for
from abreast.launcher.failures import Failure
from abreast.launcher.fork_server import Channel
from abreast.launcher.plan import Plan
from abreast.launcher.process_group import job
from abreast.launcher.rendezvous import RankInfo
from abreast.launcher.serialization import carrier
from abreast.launcher.serialization.sources import ProgramFinder

RECEIVED = True
"""The caller's acknowledgement of a payload. It also sends answers as bytes, a reason to abort, and None to exit."""

_unacknowledged: list[serialization.Payload] = []
"""Their files must stay open until the caller has received the descriptors."""

_answers: queue.SimpleQueue[bytes] = queue.SimpleQueue()
_asking = threading.Lock()


class WorkerSpec(NamedTuple):
    """All that a worker is told, apart from the payload's files."""

    info: RankInfo
    plan: Plan
    """As the worker sees it: its own device, in a cluster of the job's workers."""
    store: tuple[str, int] | None
    """The address and port of a job on several nodes. One node's workers use a FileStore."""
    prefix: str
    timeout: float
    restarts: int
    threads: int
    catching: bool
    """Whether signals are only recorded from the start, instead of ending this worker."""
    forwards_logs: bool
    switches: dict[str, Any]
    generators: tuple[Any, Any, bytes]
    manifest: serialization.Manifest
    shared: Collection[str]


def work(caller: Channel, folder: str) -> None:
    """The worker's main function. `folder` is the temporary one that this call's workers share."""
    before = set(sys.modules)
    spec, fds = caller.receive()
    may_exit = threading.Event()
    threading.Thread(target=_watch, args=(caller, folder, may_exit), name="abreast caller watch", daemon=True).start()
    _reset_process(caller, spec)
    definitions: list[Any] = []
    with _signals_as_in_caller(spec.catching):
        try:
            settings.apply_switches(spec.switches)
            process_group.pin(spec.plan.devices[0])
            sys.meta_path.insert(0, ProgramFinder(spec.manifest.program, spec.restarts > 0))
            # Not with the call's timeout, which is not meant for imports.
            with comm.watching(comm.alone()), settings.surroundings_kept():
                parts, definitions = serialization.deserialize(spec.manifest, fds, device=spec.plan.devices[0])
            for fd in fds:
                os.close(fd)
            caller.send(("loaded", warm_start.installed_modules(before)))
            carrier.unpack(parts)
            _add_to_main(definitions)
            settings.apply_generators(spec.generators, spec.info.rank)
            with settings.as_in_caller(spec.switches, spec.plan.devices[0]):
                results = _run(caller, folder, spec, parts)
            named = {f"The result of rank {rank}": result for rank, result in results.items()}
            _send(caller, "results", named, definitions)
        except BaseException as error:
            if number := signals.signal_behind(error):
                caller.send(("interrupted", number))
            else:
                _send_failure(caller, Failure.of(spec.info.rank, error), definitions)
        # Peers that wait for this rank fail now, but its connections stay open: a broken one would hide the cause.
        for world in job.worlds.values():
            with contextlib.suppress(Exception):
                comm.announce_finished(world)
        signal.pthread_sigmask(signal.SIG_BLOCK, signals.CAUGHT)
        _flush()
        caller.send(("done", warm_start.installed_modules(before)))
        may_exit.wait()
    for world in job.worlds.values():
        with contextlib.suppress(Exception):
            comm.close(world)
    # A fork ends with os._exit. Python has no public call for what a normal exit does before that.
    threading._shutdown()  # type: ignore[attr-defined]  # noqa: SLF001
    atexit._run_exitfuncs()  # noqa: SLF001
    _flush()


def _run(caller: Channel, folder: str, spec: WorkerSpec, parts: dict[str, Any]) -> dict[int, Any]:
    job.restarts = spec.restarts
    job.info, job.prefix = spec.info, spec.prefix
    job.on_message = lambda message: caller.send(("message", cloudpickle.dumps(message)))
    if spec.store:
        job.store = rendezvous.connect_store(*spec.store, spec.timeout)
        early_errors.wait_for_workers(job.store, spec.prefix, spec.info, spec.timeout)
    else:
        job.store = dist.FileStore(os.path.join(folder, "store"), -1)
    task = RankCall(parts.pop(""), parts, spec.shared, job.on_message, spec.timeout)
    return backend_for(spec.plan.needs).run_ranks(spec.plan, task)


def _send(caller: Channel, kind: str, parts: dict[str, Any], definitions: list[Any]) -> None:
    _unacknowledged.append(payload := serialization.serialize(parts, known=definitions))
    _flush()
    caller.send((kind, payload.manifest), payload.fds())


def _send_failure(caller: Channel, failure: Failure, definitions: list[Any]) -> None:
    try:
        _send(caller, "failure", {"failure": failure}, definitions)
    except Exception:  # the exception's class or attributes cannot be sent
        kinds = [kind for kind in failure.kinds if kind.__module__ == "builtins"]
        _send(caller, "failure", {"failure": failure._replace(kinds=kinds, attributes=(), pruning=None)}, [])


def _ask(caller: Channel, request: bytes) -> bytes:
    """An answer starts with its request's tag, since an interruption may have left an earlier one unread."""
    with _asking:
        caller.send(("request", tag := os.urandom(8), request))
        while not (answer := _answers.get()).startswith(tag):
            pass
        return answer.removeprefix(tag)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _watch(caller: Channel, folder: str, may_exit: threading.Event) -> None:
    """Handles the caller's messages. If the caller is gone, kills this worker and its children."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            if (reason := caller.receive()[0]) is None:
                may_exit.set()
            elif reason is RECEIVED:
                _unacknowledged.pop().close()
            elif isinstance(reason, bytes):
                _answers.put(reason)
            else:
                for world in list(job.worlds.values()):
                    comm.abort(world, reason)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


@contextlib.contextmanager
def _signals_as_in_caller(catching: bool) -> Iterator[None]:
    for number in signals.CAUGHT:
        signal.signal(number, signal.SIG_DFL)
    with signals.catching_signals() if catching else contextlib.nullcontext():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.CAUGHT)
        yield


def _reset_process(caller: Channel, spec: WorkerSpec) -> None:
    """Undoes the fork server's settings, and forwards warnings and log records to the caller."""
    gc.enable()
    job.is_worker, job.ask_caller = True, lambda request: _ask(caller, request)
    tempfile.tempdir = None
    torch.set_num_threads(spec.threads)
    sys.modules["__main__"] = types.ModuleType("__main__")
    # Whole lines, even under PYTHONUNBUFFERED, so that two ranks' lines do not run into each other.
    for number, name in ((1, "stdout"), (2, "stderr")):
        stream = open(number, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    faulthandler.enable()
    show, me = warnings.showwarning, os.getpid()

    def forward(message: Any, category: type, filename: str, lineno: int, *rest: Any) -> None:
        if os.getpid() != me:  # a loader worker
            return show(message, category, filename, lineno, *rest)
        kinds = [(kind.__module__, kind.__qualname__) for kind in category.__mro__]
        modules = (
            name for name, m in list(sys.modules.items()) if getattr(m, "__dict__", {}).get("__file__") == filename
        )
        return caller.send(("warning", str(message), kinds, filename, lineno, next(modules, "__main__")))

    warnings.showwarning = forward  # type: ignore[assignment]
    warnings.simplefilter("default", DeprecationWarning)  # the caller's filters decide
    if spec.forwards_logs:
        logging.root.handlers[:] = [_LogForwarder(caller)]  # type: ignore[arg-type]
    os.register_at_fork(after_in_child=lambda: _disconnect(caller))


def _disconnect(caller: Channel) -> None:
    caller.close()
    job.on_message = job.ask_caller = None
    logging.root.handlers[:] = [handler for handler in logging.root.handlers if not isinstance(handler, _LogForwarder)]


class _LogForwarder(logging.handlers.QueueHandler):
    def enqueue(self, record: logging.LogRecord) -> None:
        plain = {name: value for name, value in vars(record).items() if isinstance(value, (str, int, float))}
        self.queue.send(("log", plain))  # type: ignore[attr-defined]


def _add_to_main(definitions: list[Any]) -> None:
    """Lets plain pickle find the caller's `__main__` classes, as loader workers and all_gather_object need to."""
    for definition in definitions:
        if definition.__module__ == "__main__" and definition.__qualname__.isidentifier():
            setattr(sys.modules["__main__"], definition.__qualname__, definition)
    by_value = {id(definition) for definition in definitions}

    def for_spawned_child(pickler: Any, obj: Any) -> Any:
        if id(obj) in by_value and multiprocessing.context.get_spawning_popen() is not None:
            return cloudpickle.loads, (cloudpickle.dumps(obj),)
        return NotImplemented

    multiprocessing.reduction.ForkingPickler.reducer_override = for_spawned_child  # type: ignore[method-assign,assignment]
