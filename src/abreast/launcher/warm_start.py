"""The caller's side of the fork server: starting it, telling it what to preload, and replacing it when it is stale."""

from __future__ import annotations

import atexit
import contextlib
import os
import re
import site
import socket
import subprocess
import sys
import sysconfig
import threading
import weakref
from collections.abc import Iterable
from pathlib import Path

from abreast.launcher import fork_server
from abreast.launcher.fork_server import Channel

# Variables that Python, torch and the libraries under it read once, on import. A change needs a new server.
_READ_ON_IMPORT = re.compile("PYTHON|(LD|G?OMP|MKL|OPENBLAS|ATEN|HF|TRANSFORMERS|PYTORCH|TORCH(DYNAMO|INDUCTOR)?)_")
_SET_BY_TORCH = "TORCHINDUCTOR_CACHE_DIR"
_CALLER_ONLY = ("abreast.cli", "abreast.report", "abreast.__main__")
MAX_UNSAFE_IMPORTS = 3
"""After this many servers have been lost to an import, only torch and abreast are preloaded."""
_BOOT = "import runpy, sys; runpy.run_path(sys.argv.pop(1))['main']()"


_channels: weakref.WeakSet[Channel] = weakref.WeakSet()


def channel_pair() -> tuple[Channel, Channel]:
    """A fork of the caller closes these, so that their other ends notice when the caller itself dies."""
    one, other = (Channel(end.detach()) for end in socket.socketpair())
    _channels.update((one, other))
    return one, other


class ForkServer:
    """A handle on the server's process. Use `get_server` to get one."""

    def __init__(self, settings: dict[str, str], preloads: bool) -> None:
        self.settings, self.preloads = settings, preloads
        self.known: set[str] = set()
        self.channel, theirs = channel_pair()
        environ = {**os.environ, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}  # or asking about CUDA would forbid forking
        if "OMP_NUM_THREADS" not in environ:  # NumPy's pool would otherwise take all the cores in every worker
            environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]  # noqa: SLF001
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
        """Has the server import these modules while it is idle."""
        if self.preloads and _can_preload() and (new := [name for name in names if name not in self.known]):
            self.known.update(new)
            with contextlib.suppress(OSError):
                self.channel.send(("import", new))

    def learn(self, modules: Iterable[str]) -> None:
        """Has this server and its successors preload the modules that a worker needed, if that is safe."""
        with _lock:
            if self.preloads and len(_unsafe_imports) < MAX_UNSAFE_IMPORTS:
                _learned.update(dict.fromkeys(name for name in modules if name.partition(".")[0] not in _unsafe))
                self.preload(_learned)

    def fork_supervisor(self, channel: Channel, folder: str) -> None:
        """Asks for a supervisor that talks on `channel`. If the server has died, nothing will answer there."""
        with _lock, contextlib.suppress(OSError):
            self.channel.send(("supervise", folder), [channel.fileno()])

    def has_ended(self) -> bool:
        """The server's only message names an import that made forking unsafe. It exits after sending that."""
        if not self.channel.poll(0):
            return False
        with contextlib.suppress(EOFError):
            _avoid(self.channel.receive()[0])
        return True

    def close(self) -> None:
        self.channel.close()
        self.process.kill()
        self.process.wait()


_lock = threading.RLock()
_servers: dict[bool, ForkServer] = {}
_learned: dict[str, None] = {}
_unsafe = {"torch_xla", "horovod", "jax", "jaxlib", "tensorflow", "deepspeed", "mpi4py", "cupy", "coverage"}
"""Packages that are left for each worker to import."""
_unsafe_imports: list[str] = []
"""The modules whose import made a server unsafe to fork."""


def _avoid(module: str) -> None:
    _unsafe_imports.append(module)
    _unsafe.add(package := module.partition(".")[0])
    for name in list(_learned):
        if name.partition(".")[0] == package or len(_unsafe_imports) >= MAX_UNSAFE_IMPORTS:
            del _learned[name]


def get_server(preload: bool = True, *, compiler: bool = False) -> ForkServer:
    """The current server, started if need be. It does not wait: the server imports while the caller goes on.

    `compiler` says that workers will build an optimizer or call its `step`. torch then imports its compiler, which
    takes a second, and is better done once than in each worker.
    """
    settings = {
        name: value for name, value in os.environ.items() if _READ_ON_IMPORT.match(name) and name != _SET_BY_TORCH
    }
    with _lock:
        if preload in _servers and (_servers[preload].has_ended() or _servers[preload].settings != settings):
            _servers.pop(preload).close()
        if preload not in _servers:
            _servers[preload] = ForkServer(settings, preload)
        server, loaded = _servers[preload], list(sys.modules)
        # Other packages wait until a worker has needed them: the caller may have many.
        ours = [name for name in loaded if name.startswith("abreast.") and not name.startswith(_CALLER_ONLY)]
        server.preload(["torch", "abreast.launcher.worker", *ours])
        server.learn({"torch._dynamo"}.intersection(loaded) if compiler else ())
        return server


def _can_preload() -> bool:
    """macOS's libraries do not survive a fork, so there each worker imports them itself."""
    return sys.platform == "linux" and "torch" not in _unsafe_imports and len(_unsafe_imports) <= MAX_UNSAFE_IMPORTS


def installed_modules(before: set[str]) -> list[str]:
    """The modules imported since `before` that are not the user's own, which may be edited between calls."""
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    roots = tuple(os.path.join(folder, "") for folder in [*folders, str(Path(__file__).parents[1])])
    # Only new modules are looked at: in a fork, touching one copies its pages. `__dict__` gets past a lazy __getattr__.
    new = {name: sys.modules.get(name) for name in list(sys.modules) if name not in before}
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in new.items()}
    return [
        name
        for name, file in files.items()
        if isinstance(file, str) and file.startswith(roots) and not name.endswith("__main__")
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
