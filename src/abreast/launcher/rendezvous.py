"""How the processes of a cluster find each other: a store, and a barrier on it that names who is missing."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import socket
import tempfile
import time
import uuid
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil
import torch.distributed as dist

from abreast.comm.cores import usable_cores
from abreast.errors import AbreastWarning, CollectiveError, SetupError
from abreast.launcher.environment import Cluster, restarts_by_launcher

T = TypeVar("T")
LOOPBACK = ("localhost", "127.0.0.1", "::1")
WARN_AFTER = 30.0
LONGEST_POLL = 0.2
ENDED = "abreast/ended"
"""A key of the store. Once it is set, every barrier raises with its text."""
HAS_LIBUV = os.name != "nt"
"""torch's wheels for Windows are built without it, and TCPStore does not fall back by itself."""


class RankInfo(NamedTuple):
    """A process's place in its job."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    node_rank: int
    loopback: bool
    """Whether all ranks can be reached without leaving this host."""
    sharing_cores: int = 1
    """How many of the job's processes run on this one's cores."""
    restarts: int = 0
    """The highest of the ranks' counts of restarts by their launcher. torchrun's differs between nodes."""


ALONE = RankInfo(0, 1, 0, 1, 0, loopback=True)


class _Entry(NamedTuple):
    """What a process tells the others at a barrier."""

    token: str
    """Unique to this process and this barrier."""
    rank: int
    size: int
    workers: int
    node: int | None
    host: str
    cores: int
    restarts: int
    card: str
    failure: str


def name_ranks(ranks: Iterable[int], word: str = "rank") -> str:
    names = [f"{word} {rank}" for rank in ranks]
    return ", ".join(names[:16]) + (f" and {len(names) - 16} more" if len(names) > 16 else "")


def local_store() -> dist.Store:
    """A store for this process alone. torch has no HashStore on Windows; a FileStore removes its file when freed."""
    if hasattr(dist, "HashStore"):
        return dist.HashStore()
    return dist.FileStore(os.path.join(tempfile.gettempdir(), f"abreast-{uuid.uuid4().hex}"), 1)


def serve_store(address: str, port: int, timeout: float) -> dist.TCPStore:
    """Listens on loopback only if the address is a loopback one. Port 0 is any free port."""
    local = address in LOOPBACK
    try:
        listener = None
        if local:
            host, family = ("::1", socket.AF_INET6) if address == "::1" else ("127.0.0.1", socket.AF_INET)
            listener = socket.create_server((host, port), family=family)
            address, port = host, listener.getsockname()[1]
        return dist.TCPStore(
            address,
            port,
            is_master=True,
            timeout=timedelta(seconds=timeout),
            wait_for_workers=False,
            multi_tenant=True,  # so that the user's own init_process_group() can share the port
            master_listen_fd=listener.detach() if listener else None,
            use_libuv=HAS_LIBUV,
        )
    except (OSError, RuntimeError) as error:
        problem = str(error).partition("\n")[0].rstrip(".")
        raise SetupError(
            f"Rank 0 cannot listen at {address}, port {port} (MASTER_ADDR, MASTER_PORT): {problem}. Another "
            "job may be using the port, or two processes have been given rank 0 (RANK, NODE_RANK)."
        ) from None


def connect_store(address: str, port: int, timeout: float) -> dist.TCPStore:
    return dist.TCPStore(address, port, is_master=False, timeout=timedelta(seconds=timeout), use_libuv=HAS_LIBUV)


@contextlib.contextmanager
def opened_store(cluster: Cluster, timeout: float, known: dist.Store | None = None) -> Iterator[dist.Store]:
    """The job's store, opened unless it is `known`. It outlives the block, but others can find it only until then."""
    if known is not None:
        yield known
    elif cluster.address is None:
        with _store_of_one_host(cluster, timeout) as store:
            yield store
    elif cluster.rank == 0 and not cluster.store_exists:
        yield serve_store(cluster.address, cluster.port, timeout)
    else:
        address, problem = cluster.address, ""

        def answers() -> bool | None:
            nonlocal problem
            try:
                socket.create_connection((address, cluster.port), timeout=min(timeout, 5)).close()
            except OSError as error:
                problem = str(error)
                return None
            return True

        where = f"{address}, port {cluster.port} (MASTER_ADDR, MASTER_PORT)"
        wait(answers, lambda: f"rank 0 does not answer at {where}: {problem}", cluster, timeout)
        yield connect_store(address, cluster.port, timeout)


@contextlib.contextmanager
def _store_of_one_host(cluster: Cluster, timeout: float) -> Iterator[dist.Store]:
    """With no address given, rank 0 takes any free loopback port and leaves its number in a file."""
    job = hashlib.sha256(f"{cluster.job or _launcher_process()} {cluster.size}".encode()).hexdigest()[:24]
    user = os.getuid() if hasattr(os, "getuid") else 0  # on Windows st_uid is 0, and the folder is the user's own
    note = Path(tempfile.gettempdir(), f"abreast-{user}-{job}")
    if cluster.rank == 0:
        server = serve_store("127.0.0.1", 0, timeout)
        handle, draft = tempfile.mkstemp(prefix=note.name)
        with open(handle, "w", encoding="ascii") as file:
            json.dump([server.port, os.getpid()], file)
        os.replace(draft, note)
        try:
            yield server
        finally:
            note.unlink(missing_ok=True)
        return

    def port() -> int | None:
        with contextlib.suppress(OSError, ValueError):
            number, pid = json.loads(note.read_bytes())
            if note.stat().st_uid == user and psutil.pid_exists(pid):  # else a killed job left it
                return number
        return None

    absent = "rank 0 is not on this host. A job on several hosts needs MASTER_ADDR and MASTER_PORT"
    yield connect_store("127.0.0.1", wait(port, lambda: absent, cluster, timeout), timeout)


def _launcher_process() -> int:
    """The nearest ancestor that was not itself given a rank: a wrapper script may stand in between."""
    for ancestor in psutil.Process().parents():
        try:
            if not {"PMI_RANK", "OMPI_COMM_WORLD_RANK", "SLURM_LOCALID"} & ancestor.environ().keys():
                return ancestor.pid
        except psutil.Error:
            return ancestor.pid
    return 0


def barrier(
    store: dist.Store, cluster: Cluster, timeout: float, workers: int = 1, *, card: str = "", failure: str = ""
) -> tuple[str, RankInfo]:
    """Waits for all processes and checks that their environments agree. Returns an unused key prefix, and our place.

    `card` identifies an accelerator that no other process may have. If any process comes with a `failure`, all raise.

    torchrun keeps one store across restarts, so it may hold an earlier barrier. Rank 0 therefore starts a new round,
    and the others enter whichever round is current until they find their own entry in a finished one.
    """
    place = cluster.rank, cluster.size, workers, cluster.node_rank, _host(), hash(tuple(usable_cores()))
    mine = _Entry(uuid.uuid4().hex, *place, restarts_by_launcher(os.environ), card, failure)
    word = "node" if cluster.per_node else "rank"
    prefix, arrived = "", [mine]

    def poll() -> list[_Entry] | None:
        nonlocal prefix, arrived
        ended = store.check([ENDED])  # read first: a process may pass this barrier and then end
        if cluster.rank != 0 and not store.check(["abreast/round"]):
            return None
        current = f"abreast/{mine.token}" if cluster.rank == 0 else store.get("abreast/round").decode()
        if current != prefix:
            prefix = current
            store.append(f"{prefix}/arrived", _encode([mine]))  # type: ignore[attr-defined]
            if cluster.rank == 0:
                store.set("abreast/round", prefix)
        arrived = _decode(store.get(f"{prefix}/arrived"))
        if cluster.rank == 0 and (len(arrived) >= cluster.size or _conflict(arrived, cluster, word)):
            store.set(f"{prefix}/final", _encode(arrived))
        final = _decode(store.get(f"{prefix}/final")) if store.check([f"{prefix}/final"]) else []
        if ended and mine not in final:
            raise CollectiveError(store.get(ENDED).decode())
        return final if mine in final else None

    def absent() -> str:
        missing = sorted(set(range(cluster.size)) - {entry.rank for entry in arrived})
        if not missing:
            return f"{word} 0 has not let this one in. Two processes may have been given {word} {cluster.rank}"
        ranks = name_ranks(rank for node in missing for rank in range(node * workers, (node + 1) * workers))
        who = f"{name_ranks(missing, word)} ({ranks})" if word == "node" else ranks
        failed = first_failure({entry.rank: entry.failure for entry in arrived}, word)
        return f"{who} did not arrive" + (f", and {failed.rstrip('.')}" if failed else "")

    try:
        entries = sorted(wait(poll, absent, cluster, timeout), key=lambda entry: entry.rank)
        store.add(f"{prefix}/read", 1)
        deadline = time.monotonic() + 2
        while cluster.rank == 0 and store.add(f"{prefix}/read", 0) < len(entries) and time.monotonic() < deadline:
            time.sleep(0.002)  # the store may end with this process, so let all read the entries first
    except dist.DistError as error:
        raise CollectiveError(f"The job did not gather before rank 0 left: {absent()}.") from error
    except CollectiveError:
        if cluster.rank == 0 and not store.check([ENDED]):
            store.set(f"{prefix}/final", _encode(arrived))
        raise
    if failed := first_failure({entry.rank: entry.failure for entry in entries}, word):
        raise CollectiveError(failed)
    if conflict := _conflict(entries, cluster, word):
        raise SetupError(f"The environments that {cluster.launcher} gave disagree: {conflict}.")
    if len(entries) < cluster.size:
        raise CollectiveError(f"The job did not gather within rank 0's timeout: {absent()}.")
    _check_cards(entries)
    return prefix, _rank_info(mine, entries)


def announce(store: dist.Store, key: str, text: str, *, lingers: bool) -> None:
    """Leaves word for those who poll. The store's own process `lingers`, since it may be about to exit."""
    store.set(key, text)
    time.sleep(3 * LONGEST_POLL if lingers else 0)


def first_failure(failures: Mapping[int, str], word: str) -> str | None:
    """From each process's error, which is empty if it has none."""
    rank = min((rank for rank, failure in failures.items() if failure), default=None)
    return None if rank is None else f"{word} {rank} could not start, because it raised {failures[rank]}"


def _check_cards(entries: list[_Entry]) -> None:
    holders: dict[tuple[object, ...], list[int]] = {}
    for entry in entries:
        holders.setdefault((entry.host, entry.node, entry.card or entry.token), []).append(entry.rank)
    if len(ranks := max(holders.values(), key=len)) > 1:
        raise SetupError(
            f"Slurm has given {name_ranks(ranks)} one and the same GPU. --gres=gpu:N counts for a node, not for a "
            f"task: ask for --gres=gpu:{len(ranks)} or --gpus-per-task=1, or start fewer tasks. To share the GPU on "
            f"purpose, use devices=[0] * {len(ranks)}."
        )


def _encode(entries: list[_Entry]) -> str:
    return "".join(f"{json.dumps(entry)}\n" for entry in entries)


def _decode(lines: bytes) -> list[_Entry]:
    return [_Entry(*json.loads(line)) for line in lines.splitlines()]


def _rank_info(mine: _Entry, entries: list[_Entry]) -> RankInfo:
    """Where the launcher numbers no nodes, each host is one."""
    nodes = [entry.host if entry.node is None else entry.node for entry in entries]
    here = [rank for rank, node in enumerate(nodes) if node == nodes[mine.rank]]
    return RankInfo(
        mine.rank,
        mine.size,
        local_rank=here.index(mine.rank),
        local_size=len(here),
        node_rank=list(dict.fromkeys(nodes)).index(mine.host) if mine.node is None else mine.node,
        loopback=all(entry.host == mine.host for entry in entries),
        sharing_cores=sum((entry.host, entry.cores) == (mine.host, mine.cores) for entry in entries),
        restarts=max(entry.restarts for entry in entries),
    )


def _conflict(entries: list[_Entry], cluster: Cluster, word: str) -> str | None:
    working = [entry for entry in entries if not entry.failure]  # the others may not know their devices
    for key, what in (("size", f"the size (here {cluster.source})"), ("workers", "the number of devices per node")):
        if len({getattr(entry, key) for entry in working}) > 1:
            return f"{what} is " + ", ".join(f"{getattr(entry, key)} on {word} {entry.rank}" for entry in working[:16])
    rank, count = Counter(entry.rank for entry in entries).most_common(1)[0]
    return f"{count} processes have been given {word} {rank} (RANK, NODE_RANK)" if count > 1 else None


def wait(attempt: Callable[[], T | None], problem: Callable[[], str], cluster: Cluster, timeout: float) -> T:
    """Polls until `attempt` returns something. `problem` says what is missing, for the warning and the error."""
    began, warned = time.monotonic(), False
    while (result := attempt()) is None:
        waited = time.monotonic() - began
        if waited > timeout:
            raise CollectiveError(
                f"The job ({cluster.launcher}, {cluster.source}) did not gather within {timeout:g} s: {problem()}. "
                "Check that every process was started and can reach rank 0, or raise timeout."
            )
        if waited > WARN_AFTER and not warned:
            warned = True
            warnings.warn(f"Still waiting for the job to gather: {problem()}.", AbreastWarning, stacklevel=2)
        time.sleep(min(0.002 + waited / 20, LONGEST_POLL))
    return result


def _host() -> str:
    """Identifies the network namespace: containers can share a host's name but not its loopback interface."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text("ascii").strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/net')}"
    return socket.gethostname()


def own_address(peer: str) -> str | None:
    """The address by which this host reaches a peer, unless that is a loopback one."""
    with contextlib.suppress(OSError):
        family, _, _, _, target = socket.getaddrinfo(peer, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # sends nothing
            own = probe.getsockname()[0]
        return None if own.startswith(("127.", "::1")) else own
    return None


def choose_interface(peer: str) -> None:
    """Points gloo at the interface that leads to a peer. By itself it goes by the host's name, often a loopback one."""
    if name := _interface_of(own_address(peer)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _interface_of(address: str | None) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == address for entry in entries)), None)


def loopback_interface() -> str:
    return _interface_of("127.0.0.1") or "lo"
