"""Starting Horovod: under horovodrun, or among processes that another launcher or abreast itself started."""

from __future__ import annotations

import importlib.util
import ipaddress
import math
import os
import socket
import threading
from typing import Any

import torch
from torch.distributed import Store

from abreast import comm
from abreast.comm import World
from abreast.errors import SetupError
from abreast.launcher import process_group, rendezvous
from abreast.launcher.backend import Backend
from abreast.launcher.environment import Cluster, restarts_by_launcher
from abreast.launcher.plan import Plan
from abreast.launcher.process_group import job
from abreast.launcher.rendezvous import RankInfo


class HorovodBackend(Backend):
    def worker_count(self, plan: Plan) -> int:
        _check_installed()
        return super().worker_count(plan)

    def rendezvous(self, plan: Plan, cluster: Cluster, timeout: float) -> RankInfo:
        """horovodrun gives no address for a store, so Horovod starts first and broadcasts one."""
        local_rank, local_size = cluster.local_rank or 0, cluster.local_size or 1
        loopback = local_size == cluster.size
        info = RankInfo(
            cluster.rank, cluster.size, local_rank, local_size, cluster.node_rank or 0, loopback, local_size
        )
        device = process_group.device_of(plan, local_rank)
        process_group.pin(device)
        world = _start(None, info, device, timeout)
        address = "127.0.0.1" if loopback else socket.gethostname()
        server = rendezvous.serve_store(address, 0, timeout) if world.is_main else None
        address, port = world.broadcast_object((address, server and server.port))
        job.store = server or rendezvous.connect_store(address, port, timeout)
        job.worlds["horovod", device] = comm.watched(world, job.new_store())
        return info._replace(restarts=max(world.all_gather_object(restarts_by_launcher(os.environ))))

    def open_world(self, store: Store, info: RankInfo, device: torch.device, transport: str, timeout: float) -> World:
        # Horovod cannot say who is late for a collective. Through a store, the watchdog can.
        return comm.watched(_start(store, info, device, timeout), store)


BACKEND = HorovodBackend()


def _check_installed() -> None:
    if importlib.util.find_spec("horovod") is None:
        raise SetupError(
            "Strategy 'horovod' needs Horovod, which is not installed. It must be built against this torch: "
            "HOROVOD_WITH_PYTORCH=1 HOROVOD_WITH_GLOO=1 pip install --no-build-isolation horovod. "
            "Strategy 'ddp' gives the same result without it."
        )


def _start(store: Store | None, info: RankInfo, device: torch.device, timeout: float) -> World:
    """Initialises Horovod, once. `store` is None under horovodrun, which has set up Horovod's rendezvous itself."""
    _check_installed()
    import horovod.torch as hvd

    if not hasattr(hvd, "init"):
        raise SetupError("Horovod was built without PyTorch. Install it again with HOROVOD_WITH_PYTORCH=1.")
    from abreast.backends.horovod.transport import HorovodTransport

    if not hvd.is_initialized():
        uses_gloo = hvd.gloo_built() and (store is not None or "HOROVOD_GLOO_RENDEZVOUS_ADDR" in os.environ)
        if uses_gloo and not info.loopback:
            _check_host_name()
        os.environ.setdefault("HOROVOD_GLOO_TIMEOUT_SECONDS", str(max(30, math.ceil(timeout))))
        place: dict[str, object] = {}
        if store is not None and hvd.gloo_built():
            _arrange_rendezvous(store, info.rank, info.loopback)
            place = _place(store, info)
        elif store is not None and not {"OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"} & os.environ.keys():
            raise SetupError("This Horovod was built without Gloo, so only horovodrun or mpirun can start it.")
        os.environ.update({name: str(value) for name, value in place.items()})
        try:
            hvd.init(process_sets="dynamic")
        finally:
            for name in place:  # or this process and its children would seem to be under horovodrun
                del os.environ[name]
    if (hvd.rank(), hvd.size()) != (info.rank, info.size):
        raise SetupError(
            f"Horovod is rank {hvd.rank()} of {hvd.size()}, but the launcher made this process rank {info.rank} of "
            f"{info.size}. Remove the call to hvd.init(), or start the script with horovodrun."
        )
    return World(
        HorovodTransport(),
        device=device,
        local_rank=info.local_rank,
        local_size=info.local_size,
        node_rank=info.node_rank,
        timeout=timeout,
    )


def _check_host_name() -> None:
    """Horovod's Gloo listens at the address of the host's name, whatever interface it is told to use."""
    name = socket.gethostname()
    try:
        address = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)[0][4][0]
    except OSError:
        address = None
    if address is None or ipaddress.ip_address(address).is_loopback:
        raise SetupError(
            f"Horovod listens at the address of this host's name, but {name!r} resolves to {address or 'nothing'}, "
            "which other hosts cannot reach. Give the name its network address in /etc/hosts, or use strategy='ddp'."
        )


def _arrange_rendezvous(store: Store, rank: int, loopback: bool) -> None:
    """Rank 0 runs the server that horovodrun would, but on a free port, and on loopback if that is enough."""
    from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

    if rank == 0:
        server = RendezvousHTTPServer(("127.0.0.1" if loopback else "", 0), RendezvousHandler, verbose=0)
        threading.Thread(target=server.serve_forever, name="abreast horovod rendezvous", daemon=True).start()
        store.set("port", str(server.server_port))
        store.set("host", socket.gethostname())
    inner: Any = store
    while hasattr(inner, "underlying_store"):
        inner = inner.underlying_store
    os.environ.update(
        HOROVOD_CONTROLLER="gloo",
        HOROVOD_CPU_OPERATIONS="gloo",
        HOROVOD_GLOO_RENDEZVOUS_ADDR="127.0.0.1" if loopback else getattr(inner, "host", store.get("host").decode()),
        HOROVOD_GLOO_RENDEZVOUS_PORT=store.get("port").decode(),
    )
    chosen = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    if interface := rendezvous.loopback_interface() if loopback else chosen:
        os.environ.setdefault("HOROVOD_GLOO_IFACE", interface)


def _place(store: Store, info: RankInfo) -> dict[str, object]:
    """The variables that horovodrun would set. Horovod's "cross" ranks are those that share a local rank."""
    store.set(f"local rank/{info.rank}", str(info.local_rank))
    local_ranks = store.multi_get([f"local rank/{rank}" for rank in range(info.size)])  # type: ignore[attr-defined]
    cross = [rank for rank, local_rank in enumerate(local_ranks) if int(local_rank) == info.local_rank]
    return {
        "HOROVOD_HOSTNAME": f"node{info.node_rank}",
        "HOROVOD_RANK": info.rank,
        "HOROVOD_SIZE": info.size,
        "HOROVOD_LOCAL_RANK": info.local_rank,
        "HOROVOD_LOCAL_SIZE": info.local_size,
        "HOROVOD_CROSS_RANK": cross.index(info.rank),
        "HOROVOD_CROSS_SIZE": len(cross),
    }
