"""What Windows and macOS lack or refuse, imitated on Linux in every Python process of a job.

torch and the standard library need Linux's names here. So only abreast's own imports get the other system's `os`,
`sys`, `signal` and the like, while the rules for files and sockets hold for the whole process.
"""

import builtins
import contextlib
import errno
import importlib.util
import io
import mmap
import os
import select
import signal
import socket
import subprocess
import sys
import time
import types
import warnings
from pathlib import Path

ABREAST = os.path.dirname(importlib.util.find_spec("abreast").origin) + os.sep
LARGEST_CALL = 16 << 20
"""Stands for macOS's 2 GiB."""


def environment(system, folder):
    """The variables that make each Python process imitate `system`, which is "windows" or "macos"."""
    (site := Path(folder, "site")).mkdir()
    (site / "sitecustomize.py").write_text(f"import {__name__}\n{__name__}.{system}({str(site)!r})\n")
    variables = {"PYTHONPATH": os.pathsep.join([str(site), os.environ["PYTHONPATH"]])}
    return variables | ({"PYTHONWARNDEFAULTENCODING": "1"} if system == "windows" else {})


def _view(module, *, only=None, without="", **changed):
    def get(name):
        if name in without.split() or not (only is None or name in only.split() or name.startswith("__")):
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r} on this system")
        return getattr(module, name)

    view = types.ModuleType(module.__name__)
    vars(view).update(changed, __getattr__=get)
    return view


def _show_to_abreast(*views, missing=""):
    original, by_name = builtins.__import__, {view.__name__: view for view in views}

    def import_(name, globals=None, locals=None, fromlist=(), level=0):
        module = original(name, globals, locals, fromlist, level)
        if not str((globals or {}).get("__file__")).startswith(ABREAST):
            return module
        if name in missing.split():
            raise ModuleNotFoundError(f"No module named {name!r} on this system", name=name)
        return by_name.get(module.__name__, module)

    def hide_linux_files(event, arguments):
        if event in ("open", "os.listdir", "os.scandir") and str(arguments[0]).startswith(
            ("/proc/", "/sys/", "/dev/shm")
        ):
            frame = sys._getframe(1)
            while frame.f_back and frame.f_globals.get("__name__") in ("pathlib", "pathlib._local", "glob", "tempfile"):
                frame = frame.f_back
            if frame.f_code.co_filename.startswith(ABREAST):
                raise _error(errno.ENOENT, arguments[0])

    builtins.__import__ = import_
    sys.addaudithook(hide_linux_files)


def _error(code, *path):
    return OSError(code, os.strerror(code), *map(str, path))


# The names that Python's manual gives for Windows. Listing what is there also catches a use that nobody thought of.
WINDOWS_OS = """
    O_APPEND O_CREAT O_EXCL O_RDONLY O_RDWR O_TRUNC O_WRONLY SEEK_CUR SEEK_END SEEK_SET PathLike _exit abort access
    chdir chmod close cpu_count curdir devnull dup dup2 environ fdopen fsdecode fsencode fspath fstat fsync ftruncate
    get_terminal_size getcwd getenv getpid getppid isatty linesep link listdir lseek lstat makedirs mkdir path pathsep
    pipe read readlink remove rename replace rmdir scandir sep set_inheritable stat stat_result strerror truncate
    unlink urandom utime walk write
"""
WINDOWS_SIGNAL = """
    SIGABRT SIGFPE SIGILL SIGINT SIGSEGV SIGTERM SIG_DFL SIG_IGN Signals default_int_handler getsignal raise_signal
    set_wakeup_fd signal strsignal
"""


def windows(_folder):
    import multiprocessing

    import psutil

    class Process(psutil.Process):
        def memory_info(self):
            return types.SimpleNamespace(peak_wset=super().memory_info().rss)

    class FileIO(io.FileIO):
        def read(self, *size):
            if self.tell() == 0:  # the byte that the holder of the lock has locked
                raise _error(errno.EACCES, self.name)
            return super().read(*size)

    def open_(path, *arguments, **options):
        if os.path.isdir(path):
            raise _error(errno.EACCES, path)
        return os.open(path, *arguments, **options)

    warnings.filterwarnings("ignore", category=EncodingWarning)
    warnings.filterwarnings("error", category=EncodingWarning, module="abreast")
    multiprocessing.set_start_method("spawn")
    _windows_files()
    _windows_torch()
    _show_to_abreast(
        _view(os, only=WINDOWS_OS, name="nt", open=open_, kill=_terminate_process()),
        _view(sys, platform="win32"),
        _view(signal, only=WINDOWS_SIGNAL),
        _view(socket, without="AF_UNIX SCM_RIGHTS SO_REUSEPORT send_fds recv_fds"),
        _view(select, only="select"),
        _view(mmap, only="mmap ACCESS_READ ACCESS_WRITE ACCESS_COPY PAGESIZE ALLOCATIONGRANULARITY"),
        _view(time, without="clock_gettime clock_gettime_ns pthread_getcpuclockid tzset"),
        _view(io, FileIO=FileIO),
        _view(psutil, without="RLIMIT_NOFILE", Process=Process),
        missing="fcntl grp posix pty pwd readline resource syslog termios tty",
    )


def _windows_files():
    """What is open or mapped cannot be renamed, replaced or deleted, nor can its folder. Only `replace` overwrites."""

    def in_use():
        with open("/proc/self/maps", "rb") as maps:
            yield from (os.fsdecode(line.split(maxsplit=5)[-1].strip()) for line in maps)
        for descriptor in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                yield os.readlink(f"/proc/self/fd/{descriptor}")

    def guarded(function):
        def call(*paths, **options):
            if function.__name__ == "rename" and os.path.lexists(paths[1]):
                raise _error(errno.EEXIST, paths[1])
            for path in paths:
                if (descriptor := options.get("dir_fd")) is not None:
                    path = f"/proc/self/fd/{descriptor}/{path}"
                inside = os.path.join(os.path.realpath(path), "")
                if any(f"{used}/".startswith(inside) for used in in_use()):
                    raise _error(errno.EACCES, path)
            return function(*paths, **options)

        return call

    for name in ("rename", "replace", "unlink", "remove"):
        setattr(os, name, guarded(getattr(os, name)))
        if hasattr(Path, "_accessor"):  # Python 3.10's pathlib has taken its own references
            setattr(Path._accessor, name, getattr(os, name))


def _windows_torch():
    """It has no HashStore and no libuv. Its agent stops a worker with a Ctrl-C, which reaches the whole console."""
    import torch.distributed as dist

    del dist.HashStore
    connect = dist.TCPStore.__init__

    def without_libuv(*arguments, use_libuv=True, **options):
        if use_libuv:
            raise dist.DistStoreError("use_libuv was requested but PyTorch was built without libuv support")
        connect(*arguments, use_libuv=False, **options)

    dist.TCPStore.__init__ = without_libuv
    from torch.distributed.elastic.multiprocessing import api
    from torch.distributed.elastic.multiprocessing.subprocess_handler import subprocess_handler

    api.signal = _view(signal, without="SIGHUP SIGQUIT", SIGBREAK=signal.SIGQUIT, CTRL_C_EVENT=signal.SIGINT)
    api.IS_WINDOWS = subprocess_handler.IS_WINDOWS = True
    subprocess_handler.SubprocessHandler.close = lambda *_, **__: os.killpg(0, signal.SIGINT)


def _terminate_process():
    """os.kill delivers no signal: it ends the process, with the number as its exit code."""
    codes, handle = {}, subprocess.Popen._handle_exitstatus

    def kill(pid, number):
        codes[pid] = int(number)
        os.kill(pid, signal.SIGKILL)

    def with_code(process, *arguments, **options):
        handle(process, *arguments, **options)
        process.returncode = codes.get(process.pid, process.returncode)

    subprocess.Popen._handle_exitstatus = with_code
    return kill


def macos(folder):
    def limited(function, size_of):
        def call(target, data, *rest):
            if size_of(data) > LARGEST_CALL:
                raise _error(errno.EINVAL)
            return function(target, data, *rest)

        return call

    def total(buffers):
        return sum(memoryview(buffer).nbytes for buffer in buffers)

    for owner, name in [(os, "preadv"), (os, "pwritev"), (os, "readv"), (os, "writev"), (socket.socket, "sendmsg")]:
        setattr(owner, name, limited(getattr(owner, name), total))
    for name in ("send", "sendall"):
        setattr(socket.socket, name, limited(getattr(socket.socket, name), len))
    _macos_descriptors(folder)
    linux_only = "memfd_create sched_getaffinity sched_setaffinity posix_fallocate pipe2 eventfd pidfd_open O_TMPFILE"
    _show_to_abreast(
        _view(os, without=linux_only),
        _view(sys, platform="darwin"),
        _view(signal, without="sigtimedwait sigwaitinfo pidfd_send_signal SIGRTMIN"),
        _view(select, without="epoll"),
    )


def _macos_descriptors(folder):
    """A descriptor that its sender closes before it is received is lost. One that finds the buffer full is refused."""
    send_fds, recv_fds, refused = socket.send_fds, socket.recv_fds, set()

    def note(descriptor):
        status = os.stat(descriptor)
        return Path(folder, f"sent-{status.st_dev}-{status.st_ino}")

    def send(channel, buffers, descriptors):
        if descriptors and channel not in refused:
            refused.add(channel)
            raise _error(errno.EMSGSIZE)
        for descriptor in descriptors:
            with note(descriptor).open("a", encoding="ascii") as file:
                file.write(f"/proc/{os.getpid()}/fd/{descriptor}\n")
        return send_fds(channel, buffers, descriptors)

    def is_held(descriptor):
        for copy in note(descriptor).read_text("ascii").split():
            with contextlib.suppress(OSError):
                if note(copy) == note(descriptor):
                    return True
        return False

    def receive(*arguments):
        received = recv_fds(*arguments)
        if received[1]:
            time.sleep(0.05)  # a slow receiver, so that a sender that does not wait has closed its copy
        if not all(map(is_held, received[1])):
            Path(folder, "lost").touch()
            raise _error(errno.EBADF)
        return received

    socket.send_fds, socket.recv_fds = send, receive
