"""Starting Horovod: under horovodrun, or among processes that another launcher or abreast itself started."""

from __future__ import annotations

import importlib.util
import ipaddress
import json
import math
import os
import socket
import threading
from typing import TYPE_CHECKING, Any

import torch

from abreast import comm
from abreast.comm import World
from abreast.errors import SetupError
from abreast.launcher import rendezvous

if TYPE_CHECKING:
    from torch.distributed import Store


def check() -> None:
    if importlib.util.find_spec("horovod") is None:
        raise SetupError(
            "Strategy 'horovod' needs Horovod, which is not installed. It must be built against this torch: "
            "HOROVOD_WITH_PYTORCH=1 HOROVOD_WITH_GLOO=1 pip install --no-build-isolation horovod. "
            "Strategy 'ddp' gives the same result without it."
        )


def connect(
    store: Store | None,
    *,
    rank: int,
    size: int,
    local_rank: int,
    local_size: int,
    node_rank: int,
    device: torch.device,
    timeout: float,
    loopback: bool,
) -> World:
    """`store` is None under horovodrun, which has set up Horovod's rendezvous itself."""
    check()
    import horovod.torch as hvd

    if not hasattr(hvd, "init"):
        raise SetupError("Horovod was built without PyTorch. Install it again with HOROVOD_WITH_PYTORCH=1.")
    from abreast.comm.horovod import HorovodTransport

    if not hvd.is_initialized():
        if not loopback and (store is not None or "HOROVOD_GLOO_RENDEZVOUS_ADDR" in os.environ) and hvd.gloo_built():
            _check_host_name()
        os.environ.setdefault("HOROVOD_GLOO_TIMEOUT_SECONDS", str(max(30, math.ceil(timeout))))
        place: dict[str, object] = {}
        if store is not None and hvd.gloo_built():
            _arrange_rendezvous(store, rank, loopback)
            place = _place(store, rank, size, local_rank, local_size, node_rank)
        elif store is not None and not {"OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"} & os.environ.keys():
            raise SetupError("This Horovod was built without Gloo, so only horovodrun or mpirun can start it.")
        os.environ.update({name: str(value) for name, value in place.items()})
        try:
            hvd.init(process_sets="dynamic")
        finally:
            for name in place:  # or this process and its children would seem to be under horovodrun
                del os.environ[name]
    if (hvd.rank(), hvd.size()) != (rank, size):
        raise SetupError(
            f"Horovod is rank {hvd.rank()} of {hvd.size()}, but the launcher made this process rank {rank} of {size}. "
            "Remove the call to hvd.init(), or start the script with horovodrun."
        )
    world = World(
        HorovodTransport(),
        device=device,
        local_rank=local_rank,
        local_size=local_size,
        node_rank=node_rank,
        timeout=timeout,
    )
    return comm.watched(world, store or _new_store(world, timeout, loopback))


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


def _new_store(world: World, timeout: float, loopback: bool) -> Store:
    """Horovod cannot say who is late for a collective. Through a store the ranks can."""
    address = "127.0.0.1" if loopback else socket.gethostname()
    server = rendezvous.serve_store(address, 0, timeout) if world.is_main else None
    address, port = world.broadcast_object((address, server and server.port))
    return server or rendezvous.reach_store(address, port, timeout)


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
    own_loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
    if interface := own_loopback if loopback else os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        os.environ.setdefault("HOROVOD_GLOO_IFACE", interface)


def _place(store: Store, rank: int, size: int, local_rank: int, local_size: int, node_rank: int) -> dict[str, object]:
    """The variables that horovodrun would set. Horovod's "cross" ranks are those that share a local rank."""
    store.set(f"local rank/{rank}", str(local_rank))
    if rank == 0:
        store.set("local ranks", json.dumps([int(store.get(f"local rank/{other}")) for other in range(size)]))
    cross = [other for other, local in enumerate(json.loads(store.get("local ranks"))) if local == local_rank]
    return {
        "HOROVOD_HOSTNAME": f"node{node_rank}",
        "HOROVOD_RANK": rank,
        "HOROVOD_SIZE": size,
        "HOROVOD_LOCAL_RANK": local_rank,
        "HOROVOD_LOCAL_SIZE": local_size,
        "HOROVOD_CROSS_RANK": cross.index(rank),
        "HOROVOD_CROSS_SIZE": len(cross),
    }
