"""What this process knows of its job, and the process-wide set-up of a rank: device, threads and default group."""

from __future__ import annotations

import functools
import math
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from abreast import _torch, comm, registry
from abreast.comm import World, cores
from abreast.errors import SetupError
from abreast.launcher import agent_link, rendezvous
from abreast.launcher.environment import USE_CPU, Cluster, detection_is_on, restarts_by_launcher, switch_is_on
from abreast.launcher.plan import Hardware, Plan
from abreast.launcher.rendezvous import ALONE, RankInfo

DEFAULT_TIMEOUT = 1800.0
USER_GROUP = "torch.distributed's process group"
"""Stands for the launcher when the user has called `init_process_group`."""


@dataclass
class Job:
    """The job that this process has joined."""

    info: RankInfo | None = None
    store: dist.Store | None = None
    prefix: str = ""
    """Starts our keys in the store, which torchrun or the user may use too."""
    stores_made: int = 0
    meetings: int = 0
    """How often this process has set out to meet the job's others."""
    worlds: dict[tuple[str, torch.device], World] = field(default_factory=dict)
    """By the transport that was asked for, and the device."""
    group: dist.ProcessGroup | None = None
    """The default process group, if we made it."""
    is_worker: bool = False
    restarts: int = 0
    nodes: int | None = None
    on_message: Callable[[Any], None] | None = None
    """In a worker, sends a message to the caller."""
    ask_caller: Callable[[bytes], bytes] | None = None
    """In a worker, sends a request of trials.py to the caller, and waits for the answer."""

    def new_store(self) -> dist.Store:
        """An unused part of the store. All ranks must ask in the same order."""
        assert self.store is not None
        self.stores_made += 1
        return dist.PrefixStore(f"{self.prefix}/{self.stores_made}", self.store)


job = Job()
this_thread = threading.local()
"""A rank that is a thread has its own `on_message` here."""


def to_caller(message: Any) -> None:
    """Hands a message to the `on_message` of the `run_workers` that started this rank."""
    if (deliver := getattr(this_thread, "on_message", None) or job.on_message) is not None:
        deliver(message)


def attempt() -> int:
    """How often the job has been restarted, by us, by torchrun or by Slurm. Ranks that have joined agree on it.

    `abreast run` counts only once a rank has asked: a job that was stopped sooner has no checkpoints of its own, and
    must not resume those of an earlier run.
    """
    if (link := link_to_agent()) is not None:
        link.report_sources()
        agent_link.post(link.folder / agent_link.RESUMES)
    return job.restarts + max(restarts_by_launcher(os.environ), job.info.restarts if job.info else 0)


@functools.cache
def link_to_agent() -> agent_link.AgentLink | None:
    """Under `abreast run`, starts listening to this node's agent."""

    def abort(reason: str) -> None:
        for world in list(job.worlds.values()):
            comm.abort(world, reason)

    folder = os.environ.get(agent_link.FOLDER)
    return agent_link.AgentLink(Path(folder), abort) if folder else None


def check_timeout(name: str, seconds: object, error: type[ValueError] = SetupError) -> None:
    if isinstance(seconds, bool) or not isinstance(seconds, (int, float)) or not 0 < seconds < 1e9:
        raise error(f"{name} must be a positive number of seconds below 1e9, not {seconds!r}.")


@functools.cache
def _has_xla() -> bool:
    return registry.backend("xla.runtime").available()


def find_hardware() -> Hardware:
    """This host's accelerators. No device is opened."""
    if switch_is_on(os.environ, USE_CPU, default=False):
        return Hardware(hidden=True)
    if _has_xla():
        return Hardware("xla")
    accelerator = torch.accelerator.current_accelerator()
    count = torch.get_device_module(accelerator.type).device_count() if accelerator else 0
    return Hardware(accelerator.type, count) if accelerator and count else Hardware()


def has_user_group() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.group.WORLD is not job.group


def user_cluster() -> Cluster | None:
    """This process's place in the default process group that the user made."""
    size = dist.get_world_size()
    if size == 1 or not detection_is_on(os.environ):
        return None
    node = os.environ.get("GROUP_RANK", os.environ.get("NODE_RANK", ""))
    return Cluster(
        USER_GROUP,
        f"size {size}",
        dist.get_rank(),
        size,
        node_rank=int(node) if node.isdecimal() else None,
        address=os.environ.get("MASTER_ADDR"),
    )


def barrier(
    cluster: Cluster, timeout: float, workers: int = 1, *, card: str = "", failure: str = ""
) -> tuple[str, RankInfo]:
    """`rendezvous.barrier` on the job's store, which the first call opens."""
    job.meetings += 1
    if cluster.launcher == USER_GROUP:
        job.store = _torch.default_store()
    with rendezvous.opened_store(cluster, timeout, job.store) as job.store:
        prefix, info = rendezvous.barrier(job.store, cluster, timeout, workers, card=card, failure=failure)
    if not info.loopback and cluster.address:
        rendezvous.choose_interface(cluster.address)
    return prefix, info


def bound_card(plan: Plan) -> str:
    """Identifies the one GPU that a task of srun sees, which may or may not be its own."""
    bound = plan.cluster and plan.cluster.launcher == "srun" and len(plan.devices) == 1 and not plan.listed
    if not bound or plan.device_kind != "cuda":
        return ""
    # The slices of one card can have its UUID, and the cards of two tasks the same number.
    return f"{torch.cuda.get_device_properties(0).uuid} {os.environ.get('CUDA_VISIBLE_DEVICES')}"


def device_of(plan: Plan, local_rank: int) -> torch.device:
    if len(plan.devices) == 1:
        return plan.devices[0]
    if plan.cluster and plan.cluster.launcher == USER_GROUP and plan.device_kind != "cpu" and not plan.listed:
        chosen = torch.accelerator.current_device_index()
        return plan.devices[chosen or local_rank % len(plan.devices)]
    if local_rank >= len(plan.devices) and plan.device_kind != "cpu":
        raise SetupError(f"Local rank {local_rank} has no device among {', '.join(map(str, plan.devices))}.")
    return plan.devices[local_rank % len(plan.devices)]


def alone(plan: Plan, timeout: float) -> World:
    """The World of a plan with one rank."""
    device = plan.devices[0]
    pin(device)
    if (cores.cpu_quota() or math.inf) < torch.get_num_threads():  # torch follows the affinity by itself, but no quota
        divide_cores(1)
    if plan.needs.process_group and not dist.is_initialized():
        init_default_group(rendezvous.local_store(), ALONE, device, timeout)
    return comm.alone(device, timeout)


def init_default_group(store: dist.Store, info: RankInfo, device: torch.device, timeout: float) -> None:
    if info.loopback:
        loopback = rendezvous.loopback_interface()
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
    """Makes a GPU the calling thread's current one."""
    if device.type not in ("cpu", "mps", "xla"):
        torch.accelerator.set_device_index(device)


def threads_each(ranks: int) -> int:
    """How many CPU threads each of `ranks` that share this process's cores should use."""
    return cores.threads_asked() or max(1, min(torch.get_num_threads(), cores.core_count()) // ranks)


def divide_cores(ranks: int) -> None:
    if not os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(threads_each(ranks))
