"""This process's part in a plan: where it stands, and the World that connects it to the others."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import threading
import time
from dataclasses import dataclass, field, replace
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from abreast import comm
from abreast.comm import World
from abreast.comm.threads import local_store
from abreast.errors import SetupError
from abreast.launcher import rendezvous
from abreast.launcher.environment import USE_CPU, Cluster, detection_is_on, restarts_by_launcher, switch_is_on
from abreast.launcher.plan import CPU, Devices, Hardware, Plan, make_plan
from abreast.launcher.rendezvous import RankInfo
from abreast.strategies.needs import Needs

DEFAULT_TIMEOUT = 1800.0
OWN_GROUP = "torch.distributed's process group"


@dataclass
class _Job:
    """What this process knows of the job that it is in."""

    cluster: Cluster | None = None
    store: dist.Store | None = None
    """The whole store; `prefix` is our corner of it."""
    prefix: str = ""
    info: RankInfo | None = None
    worlds: dict[tuple[str, torch.device], World] = field(default_factory=dict)
    group: object = None
    """The default process group, if we made it."""
    is_worker: bool = False
    restarts: int = 0
    nodes: int | None = None


job = _Job()


def plan_for(devices: Devices, needs: Needs, *, nodes: int | None = None) -> Plan:
    """What `devices` and a strategy's needs come to, for this process, on this hardware, under this launcher."""
    hardware, inside, current = find_hardware(), None, comm.current()
    if current is not None and (job.is_worker or comm.shares_process(current)):
        name = "threads" if comm.shares_process(current) else "launch"
        inside = Cluster(
            name, f"{current.size} ranks", current.rank, current.size, current.local_rank, current.local_size
        )
        kind = current.device.type
        if kind == "cpu" and not _names_a_kind(devices):
            hardware = Hardware()
        elif kind == "xla":
            return make_plan(devices, needs, nodes, {}, Hardware(kind, xla_cores=current.local_size), inside)
        if not _names_a_kind(devices) and kind != "cpu":  # ranks that were given a list may share a card
            hardware = replace(hardware, count=max(hardware.count, current.local_size))
    elif dist.is_available() and dist.is_initialized() and dist.group.WORLD is not job.group:
        inside = _own_group()
    elif current is not None and current.size == 1 and job.info is None and devices in ("auto", 1):
        on_xla = "xla" in (current.device.type, needs.device_kind)
        devices = devices if on_xla else [current.device]  # in a launch on one device, that device is all there is
    if hardware.kind == "xla" or needs.device_kind == "xla" or "xla" in str(devices):
        from abreast.launcher import xla

        hardware = replace(hardware, xla_cores=xla.layout()[1])
        if detection_is_on(os.environ) and (pod := xla.pod()):
            node, count, address, port = pod
            place = Cluster("a TPU pod", f"{count} hosts", node, count, 0, 1, node, address, port, per_node=True)
            hardware = replace(hardware, pod=place)
    job.nodes = nodes or job.nodes
    return make_plan(devices, needs, nodes, os.environ, hardware, inside)


def _names_a_kind(devices: Devices) -> bool:
    return not isinstance(devices, int) and devices != "auto"


def _own_group() -> Cluster | None:
    size = dist.get_world_size()
    if size == 1 or not detection_is_on(os.environ):
        return None
    node = os.environ.get("GROUP_RANK", os.environ.get("NODE_RANK", ""))
    return Cluster(
        OWN_GROUP,
        f"size {size}",
        dist.get_rank(),
        size,
        node_rank=int(node) if node.isdecimal() else None,
        address=os.environ.get("MASTER_ADDR"),
    )


@functools.cache
def _has_xla() -> bool:
    from abreast.launcher import xla

    return xla.available()


def find_hardware() -> Hardware:
    if switch_is_on(os.environ, USE_CPU, default=False):
        return Hardware(hidden=True)
    if _has_xla():
        return Hardware("xla")
    accelerator = torch.accelerator.current_accelerator()
    count = torch.get_device_module(accelerator.type).device_count() if accelerator else 0
    return Hardware(accelerator.type, count) if accelerator and count else Hardware()


def world() -> World:
    """This process's World. Under a launcher the first call joins the job; outside any, it has size 1."""
    if (current := comm.current()) is not None:
        return current
    plan = plan_for("auto", Needs("auto"), nodes=job.nodes if "NODE_RANK" in os.environ else None)
    if plan.cluster is None:
        return comm.alone(host_of(plan.devices[0]))
    if torch.utils.data.get_worker_info() is not None:
        raise SetupError("A DataLoader's worker cannot join the job. Call abreast.world() before making the dataset.")
    if plan.starts:  # a node's process, outside the workers that it may start: the world is that of the nodes
        plan = replace(plan, needs=Needs(), workers=None, device_kind="cpu", devices=(CPU,))
    return join(plan)


def attempt() -> int:
    """How often the job has been restarted, by us, by torchrun or by Slurm."""
    return job.restarts + restarts_by_launcher(os.environ)


def join(plan: Plan, *, timeout: float = DEFAULT_TIMEOUT) -> World:
    """The World of a plan that starts nothing. Joining is collective, and happens once per transport and device."""
    cluster, current = plan.cluster, comm.current()
    if current is not None and cluster and (cluster.launcher == "threads" or current.device.type == "xla"):
        if plan.needs.process_group or plan.needs.transport not in ("auto", comm.transport_name(current)):
            raise SetupError(f"Strategy {plan.strategy!r} needs a process per rank, but these ranks are threads.")
        return current
    if plan.device_kind == "xla":
        return _join_xla(plan, timeout)
    if cluster is None or (cluster.size == 1 and job.info is None):
        return _alone(plan, timeout)
    if job.info is None:
        _meet(plan, cluster, timeout)
    assert job.info is not None
    if current is not None and current.device.type == plan.device_kind and not plan.listed:
        device = current.device
    else:
        device = _device_of(plan, job.info.local_rank)
    joined = connect(plan.needs, device, timeout)
    if current is None:
        comm.set_current(joined)
    return joined


def _device_of(plan: Plan, local_rank: int) -> torch.device:
    if len(plan.devices) == 1:
        return plan.devices[0]
    if plan.cluster and plan.cluster.launcher == OWN_GROUP and plan.device_kind != "cpu" and not plan.listed:
        chosen = torch.accelerator.current_device_index()
        return plan.devices[chosen or local_rank % len(plan.devices)]
    if local_rank >= len(plan.devices) and plan.device_kind != "cpu":
        raise SetupError(f"Local rank {local_rank} has no device among {', '.join(map(str, plan.devices))}.")
    return plan.devices[local_rank % len(plan.devices)]


def _alone(plan: Plan, timeout: float) -> World:
    device = plan.devices[0]
    pin(device)
    info = RankInfo(0, 1, 0, 1, 0, loopback=True)
    if plan.needs.process_group:
        _make_default_group(local_store(), info, device, timeout)
    return comm.alone(device)


def _join_xla(plan: Plan, timeout: float) -> World:
    from abreast.launcher import xla

    cluster = plan.cluster
    if plan.needs.replicas == "one":
        return xla.spmd(timeout=timeout)
    if cluster is None or cluster.size == 1:
        return xla.one_core(plan.devices[0].index, timeout=timeout)
    joined = thread_worlds(plan, timeout)[0]
    comm.set_current(joined)
    return joined


def thread_worlds(plan: Plan, timeout: float) -> list[World]:
    """A World for each of this process's threads, joined with those of the launcher's other processes."""
    across = None
    if plan.cluster and plan.cluster.size > 1:
        if job.info is None:
            _meet(plan, plan.cluster, timeout)
        across = connect(plan.needs if plan.device_kind != "xla" else Needs(), host_of(plan.devices[0]), timeout)
    if plan.device_kind != "xla":
        return comm.thread_worlds(list(plan.devices), across=across, timeout=timeout)
    from abreast.launcher import xla

    return xla.thread_worlds(across, timeout=timeout)


def host_of(device: torch.device) -> torch.device:
    """XLA's processes connect as CPU ranks, and exchange tensors through XLA itself."""
    return CPU if device.type == "xla" else device


def _meet(plan: Plan, cluster: Cluster, timeout: float) -> None:
    if cluster.launcher == "torchrun" and os.name == "posix":
        threading.Thread(target=_end_with, args=(os.getppid(),), name="abreast launcher watch", daemon=True).start()
    if cluster.launcher == "horovodrun":
        _meet_through_horovod(plan, cluster, timeout)
    else:
        job.prefix, job.info = gather(cluster, timeout)
    assert job.info is not None
    if not os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(threads_each(job.info.sharing_cores))


def _end_with(parent: int) -> None:
    """A torchrun that is killed leaves its workers running."""
    while os.getppid() == parent:
        time.sleep(0.5)
    for process in [*psutil.Process().children(recursive=True), psutil.Process()]:
        with contextlib.suppress(psutil.Error):
            process.kill()


def gather(cluster: Cluster, timeout: float, workers: int = 1) -> tuple[str, RankInfo]:
    """A roll call of the launcher's processes, through a store that is opened once and kept."""
    if cluster.launcher == OWN_GROUP:
        job.store = dist.distributed_c10d._get_default_store()
    if job.store is None:
        with rendezvous.opened_store(cluster, timeout) as store:
            job.store, job.cluster = store, cluster
            prefix, info = rendezvous.barrier(store, cluster, timeout, workers)
    else:
        prefix, info = rendezvous.barrier(job.store, cluster, timeout, workers)
    if not info.loopback and cluster.address:
        rendezvous.choose_interface(cluster.address)
    return prefix, info


def _meet_through_horovod(plan: Plan, cluster: Cluster, timeout: float) -> None:
    local_rank, local_size = cluster.local_rank or 0, cluster.local_size or 1
    place = (cluster.rank, cluster.size, local_rank, local_size, cluster.node_rank or 0)
    job.info, job.cluster = RankInfo(*place, loopback=local_size == cluster.size, sharing_cores=local_size), cluster
    connect(Needs(transport="horovod"), _device_of(plan, local_rank), timeout)


def _store(name: str, timeout: float) -> dist.Store:
    assert job.info is not None
    if job.store is None:  # horovodrun names no address, so Horovod carries one
        address = "127.0.0.1" if job.info.loopback else socket.gethostname()
        server = rendezvous.serve_store(address, 0, timeout) if job.info.rank == 0 else None
        address, port = next(iter(job.worlds.values())).broadcast_object((address, server and server.port))
        job.store = server or rendezvous.reach_store(address, port, timeout)
    return dist.PrefixStore(f"{job.prefix}/{name}", job.store)


def connect(needs: Needs, device: torch.device, timeout: float) -> World:
    """This process's World over the transport that `needs` asks for. The info must be known."""
    info = job.info
    assert info is not None
    pin(device)
    fitting = (
        known
        for (transport, where), known in job.worlds.items()
        if where == device and needs.transport in ("auto", transport, comm.transport_name(known))
    )
    if (found := next(fitting, None)) is not None:
        comm.set_timeout(found, timeout)
    else:
        options = {**info._asdict(), "device": device, "timeout": timeout}
        del options["sharing_cores"]
        name = f"world {len(job.worlds)}"
        if needs.transport == "horovod":
            from abreast.launcher import horovod

            by_horovodrun = job.cluster is not None and job.cluster.launcher == "horovodrun"
            found = horovod.connect(None if by_horovodrun else _store(name, timeout), **options)
        else:
            found = comm.connect(_store(name, timeout), transport=needs.transport, **options)
        job.worlds[needs.transport, device] = found
    if needs.process_group and not dist.is_initialized():
        _make_default_group(_store(f"group {_count_group()}", timeout), info, device, timeout)
    return found


_count_group = iter(range(2**62)).__next__  # a user may destroy the group between two calls


def _make_default_group(store: dist.Store, info: RankInfo, device: torch.device, timeout: float) -> None:
    if dist.is_initialized():
        return
    if info.loopback:
        loopback = rendezvous.interface_of("127.0.0.1") or "lo"
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(
        backend if device.type == "cpu" else f"cpu:gloo,{device.type}:{backend}",
        store=store,
        rank=info.rank,
        world_size=info.size,
        timeout=timedelta(seconds=timeout),
        device_id=None if device.type == "cpu" else device,  # or torch 2.16's NCCL takes the card of the rank's number
    )
    job.group = dist.group.WORLD


def pin(device: torch.device) -> None:
    if device.type not in ("cpu", "mps", "xla"):
        torch.accelerator.set_device_index(device)


def threads_each(ranks: int) -> int:
    """How many CPU threads each of `ranks` that share this process's cores should use."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    return max(1, min(torch.get_num_threads(), len(rendezvous.usable_cores())) // ranks)
