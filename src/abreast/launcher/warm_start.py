"""The caller's side of the warm server: starting it, teaching it what to import, and replacing it when it is stale."""

from __future__ import annotations

import atexit
import contextlib
import os
import site
import socket
import subprocess
import sys
import sysconfig
import threading
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path

from abreast.launcher import fork_server
from abreast.launcher.fork_server import Channel

# Variables that Python, torch and the libraries under it read once, on import. A change needs a new server.
_READ_ON_IMPORT: tuple[str, ...] = (
    "PYTHON",
    "LD_",
    "OMP_",
    "GOMP_",
    "MKL_",
    "OPENBLAS_",
    "ATEN_",
    "HF_",
    "TRANSFORMERS_",
    "PYTORCH_",
)
_READ_ON_IMPORT += ("TORCH_", "TORCHDYNAMO_", "TORCHINDUCTOR_")
_SET_BY_TORCH = "TORCHINDUCTOR_CACHE_DIR"
MAX_LOST = 3
_BOOT = "import runpy, sys; runpy.run_path(sys.argv.pop(1))['main']()"


_channels: weakref.WeakSet[Channel] = weakref.WeakSet()


def channel_pair() -> tuple[Channel, Channel]:
    """A fork of the caller closes these, so that their other ends notice when the caller itself dies."""
    one, other = (Channel(end.detach()) for end in socket.socketpair())
    _channels.update((one, other))
    return one, other


class _Server:
    def __init__(self, settings: dict[str, str]) -> None:
        self.settings = settings
        self.known: set[str] = set()
        self.channel, theirs = channel_pair()
        environ = {**os.environ, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}  # or asking about CUDA would forbid forking
        if "OMP_NUM_THREADS" not in environ:  # NumPy's pool would otherwise take all the cores in every worker
            environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        self.process = subprocess.Popen(
            [sys.executable, *flags, "-c", _BOOT, fork_server.__file__, str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=environ,
            cwd="/",
            start_new_session=True,  # the terminal's Ctrl-C goes to the caller alone, which passes it on
        )
        theirs.close()
        self.channel.send([os.path.abspath(entry) for entry in sys.path])

    def preload(self, names: Iterable[str]) -> None:
        if new := [name for name in names if name not in self.known]:
            self.known.update(new)
            with contextlib.suppress(OSError):
                self.channel.send(("import", new))

    def has_ended(self) -> bool:
        """It speaks only to name an import that was unsafe, and then ends."""
        if not self.channel.has_news(0):
            return False
        with contextlib.suppress(EOFError):
            _avoid(self.channel.receive()[0])
        return True

    def close(self) -> None:
        self.channel.close()
        self.process.kill()
        self.process.wait()


_lock = threading.RLock()
_servers: dict[bool, _Server] = {}
_learned: dict[str, None] = {}
_unsafe = {"torch_xla", "horovod", "jax", "jaxlib", "tensorflow", "deepspeed", "mpi4py", "cupy", "coverage"}
"""Packages that are left for each worker to import."""
_lost_to: list[str] = []
"""The imports that have cost a server."""


def _avoid(module: str) -> None:
    _lost_to.append(module)
    _unsafe.add(package := module.partition(".")[0])
    for name in list(_learned):
        if name.partition(".")[0] == package or len(_lost_to) >= MAX_LOST:
            del _learned[name]


def _server(warm: bool) -> _Server:
    settings = {
        name: value for name, value in os.environ.items() if name.startswith(_READ_ON_IMPORT) and name != _SET_BY_TORCH
    }
    if warm in _servers and (_servers[warm].has_ended() or _servers[warm].settings != settings):
        _servers.pop(warm).close()
    if warm not in _servers:
        _servers[warm] = _Server(settings)
    if warm and _can_preload():
        # Other packages wait until a worker has needed them: the caller may have many.
        ours = [name for name in list(sys.modules) if name.startswith("abreast.") and _is_for_workers(name)]
        _servers[warm].preload(["torch", "abreast.launcher.worker", *ours, *_learned])
    return _servers[warm]


def _can_preload() -> bool:
    """macOS's libraries do not survive a fork, so there each worker imports them itself."""
    return sys.platform == "linux" and "torch" not in _lost_to and len(_lost_to) <= MAX_LOST


def _is_for_workers(name: str) -> bool:
    return not name.startswith(("abreast.cli", "abreast.report", "abreast.__main__"))


def warm_up() -> None:
    """Starts the server without waiting for it, so that it imports torch while the caller does something else."""
    with _lock:
        _server(warm=True)


def ask_for_supervisor(theirs: Channel, folder: str, *, warm: bool) -> Callable[[], bool]:
    """Sends the server the supervisor's end of a channel. Returns a check of whether that server still runs."""
    with _lock, contextlib.suppress(OSError):
        asked = _server(warm)
        asked.channel.send(("supervise", folder), [theirs.fileno()])
        return lambda: asked.process.poll() is None
    return lambda: False


def learn(modules: list[str]) -> None:
    """Has the server import, while it is idle, what a worker had to."""
    with _lock:
        safe = [name for name in modules if name.partition(".")[0] not in _unsafe and len(_lost_to) < MAX_LOST]
        _learned.update(dict.fromkeys(safe))
        if True in _servers and _can_preload():
            _servers[True].preload(safe)


def expect_optimizers() -> None:
    """Building or stepping an optimizer imports the compiler, which takes a second. Better once than in each worker."""
    if "torch._dynamo" in sys.modules:
        learn(["torch._dynamo"])


def installed_modules(before: set[str]) -> list[str]:
    """The modules imported since `before` that are not the user's own, which may be edited between calls."""
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    roots = tuple(os.path.join(folder, "") for folder in [*folders, str(Path(__file__).parents[1])])
    # vars() gets past the __getattr__ of a lazy module, which would import more.
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    return [
        name
        for name, file in files.items()
        if name not in before and isinstance(file, str) and file.startswith(roots) and not name.endswith("__main__")
    ]


@atexit.register
def _close_servers() -> None:
    while _servers:
        _servers.popitem()[1].close()


def _forget_servers() -> None:
    global _lock
    _lock = threading.RLock()
    for channel in list(_channels):
        channel.close()
    for forked in _servers.values():
        forked.process.returncode = 0  # not this process's child
    _servers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_servers)
