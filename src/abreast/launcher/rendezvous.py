"""How the processes of a cluster find each other: a store, and a roll call through it."""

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
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil
import torch.distributed as dist

from abreast.errors import AbreastWarning, CollectiveError, SetupError
from abreast.launcher.environment import Cluster

T = TypeVar("T")
LOOPBACK = ("localhost", "127.0.0.1", "::1")
WARN_AFTER = 30.0
HAS_LIBUV = os.name != "nt"
"""torch's wheels for Windows are built without it, and TCPStore does not fall back by itself."""


class RankInfo(NamedTuple):
    """A process's place, once all is known."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    node_rank: int
    loopback: bool
    """Whether all ranks can be reached without leaving this host."""
    sharing_cores: int = 1
    """How many of the job's processes run on this one's cores."""


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def name_ranks(ranks: Iterable[int], word: str = "rank") -> str:
    names = [f"{word} {rank}" for rank in ranks]
    return ", ".join(names[:16]) + (f" and {len(names) - 16} more" if len(names) > 16 else "")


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
        raise SetupError(
            f"Rank 0 cannot listen at {address}, port {port} (MASTER_ADDR, MASTER_PORT): {_first_line(error)}. Another "
            "job may be using the port, or two processes have been given rank 0 (RANK, NODE_RANK)."
        ) from None


def reach_store(address: str, port: int, timeout: float) -> dist.TCPStore:
    return dist.TCPStore(address, port, is_master=False, timeout=timedelta(seconds=timeout), use_libuv=HAS_LIBUV)


@contextlib.contextmanager
def opened_store(cluster: Cluster, timeout: float) -> Iterator[dist.Store]:
    """The job's store. It outlives the block, which only bounds the time in which latecomers can find it."""
    if cluster.address is None:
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
        _wait(answers, lambda: f"rank 0 does not answer at {where}: {problem}", cluster, timeout)
        yield reach_store(address, cluster.port, timeout)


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
    yield reach_store("127.0.0.1", _wait(port, lambda: absent, cluster, timeout), timeout)


def _launcher_process() -> int:
    """The nearest ancestor that was not itself given a rank: a wrapper script may stand in between."""
    for ancestor in psutil.Process().parents():
        try:
            if not {"PMI_RANK", "OMPI_COMM_WORLD_RANK", "SLURM_LOCALID"} & ancestor.environ().keys():
                return ancestor.pid
        except psutil.Error:
            return ancestor.pid
    return 0


def barrier(store: dist.Store, cluster: Cluster, timeout: float, workers: int = 1) -> tuple[str, RankInfo]:
    """Waits for all, and checks that their environments agree. Returns a key prefix that is new, and the info.

    torchrun keeps one store across restarts, so it may hold an earlier roll call. Rank 0 therefore opens a new list,
    and the others sign whichever list is open until they find their own signature in a finished one.
    """
    card = {
        "signature": uuid.uuid4().hex,
        "rank": cluster.rank,
        "size": cluster.size,
        "workers": workers,
        "node": cluster.node_rank,
        "host": _host(),
        "cores": hash(tuple(usable_cores())),
    }
    word = "node" if cluster.launcher in ("NODE_RANK", "abreast run") else "rank"
    prefix, cards = "", [card]

    def finished_list() -> list[dict[str, Any]] | None:
        nonlocal prefix, cards
        if cluster.rank == 0:
            opened = f"abreast/{card['signature']}"
        elif store.check(["abreast/open"]):
            opened = store.get("abreast/open").decode()
        else:
            return None
        if opened != prefix:
            prefix = opened
            store.append(f"{prefix}/cards", json.dumps(card) + "\n")  # type: ignore[attr-defined]
            if cluster.rank == 0:
                store.set("abreast/open", prefix)
        cards = [json.loads(line) for line in store.get(f"{prefix}/cards").splitlines()]
        if cluster.rank == 0 and (len(cards) >= cluster.size or _conflict(cards, cluster, word)):
            store.set(f"{prefix}/all", json.dumps(cards))
        final = json.loads(store.get(f"{prefix}/all")) if store.check([f"{prefix}/all"]) else []
        return final if card in final else None

    def absent() -> str:
        missing = sorted(set(range(cluster.size)) - {other["rank"] for other in cards})
        if not missing:
            return f"{word} 0 has not let this one in. Two processes may have been given {word} {cluster.rank}"
        ranks = name_ranks(rank for node in missing for rank in range(node * workers, (node + 1) * workers))
        return f"{name_ranks(missing, word)} ({ranks}) did not arrive" if word == "node" else f"{ranks} did not arrive"

    try:
        everyone = sorted(_wait(finished_list, absent, cluster, timeout), key=lambda other: other["rank"])
        conflict = _conflict(everyone, cluster, word)
        store.add(f"{prefix}/read", 1)
        deadline = time.monotonic() + 2
        while cluster.rank == 0 and store.add(f"{prefix}/read", 0) < len(everyone) and time.monotonic() < deadline:
            time.sleep(0.002)  # the store may end with this process, so let all read the list first
    except dist.DistError as error:
        raise CollectiveError(f"The job did not gather before rank 0 left: {absent()}.") from error
    except CollectiveError:
        if cluster.rank == 0:
            store.set(f"{prefix}/all", json.dumps(cards))
        raise
    if conflict:
        raise SetupError(f"The environments that {cluster.launcher} gave disagree: {conflict}.")
    if len(everyone) < cluster.size:
        raise CollectiveError(f"The job did not gather within rank 0's timeout: {absent()}.")
    nodes = [(other["node"],) if other["node"] is not None else other["host"] for other in everyone]
    here = [rank for rank, node in enumerate(nodes) if node == nodes[cluster.rank]]
    return prefix, RankInfo(
        cluster.rank,
        cluster.size,
        here.index(cluster.rank),
        len(here),
        cluster.node_rank if cluster.node_rank is not None else list(dict.fromkeys(nodes)).index(nodes[cluster.rank]),
        loopback=len({other["host"] for other in everyone}) == 1,
        sharing_cores=sum(other["host"] == card["host"] and other["cores"] == card["cores"] for other in everyone),
    )


def _conflict(cards: list[dict[str, Any]], cluster: Cluster, word: str) -> str | None:
    for key, what in (("size", f"the size (here {cluster.source})"), ("workers", "the number of devices per node")):
        if len({card[key] for card in cards}) > 1:
            return f"{what} is " + ", ".join(f"{card[key]} on {word} {card['rank']}" for card in cards[:16])
    rank, count = Counter(card["rank"] for card in cards).most_common(1)[0]
    return f"{count} processes have been given {word} {rank} (RANK, NODE_RANK)" if count > 1 else None


def _wait(attempt: Callable[[], T | None], problem: Callable[[], str], cluster: Cluster, timeout: float) -> T:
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
        time.sleep(min(0.002 + waited / 20, 0.2))
    return result


def _host() -> str:
    """Containers can share a host's name and still not share its loopback."""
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
    if name := interface_of(own_address(peer)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def interface_of(address: str | None) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == address for entry in entries)), None)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".")
