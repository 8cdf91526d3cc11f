"""The hooks through which a back end changes how ranks are planned, connected and run."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from abreast import comm, registry
from abreast.comm import World
from abreast.launcher import process_group
from abreast.launcher.environment import Cluster
from abreast.launcher.plan import Devices, Hardware, Plan, Request, read_request
from abreast.launcher.process_group import job
from abreast.launcher.rendezvous import RankInfo
from abreast.launcher.signals import exit_with_parent
from abreast.strategies.needs import Needs

# The package of abreast.backends that serves a kind of device, a transport, a kind of replica or a launcher.
_PACKAGES = {
    "xla": "xla",
    "horovod": "horovod",
    "horovodrun": "horovod",
    "threads": "threads",
    "node-threads": "threads",
}


class RankCall(NamedTuple):
    """`fn(parts)`, to be run on every rank."""

    fn: Callable[[dict[str, Any]], Any]
    parts: dict[str, Any]
    shared: Collection[str]
    """The keys of the parts that ranks share instead of copying."""
    on_message: Callable[[Any], None] | None
    """Receives what the ranks pass to `to_caller`."""
    timeout: float
    uses_compiler: bool = True
    """Whether the ranks may import torch's compiler, as an optimizer's own code does."""


class Backend:
    """One process per rank, over abreast's own transports. A back end overrides what it does differently."""

    preload = True
    """Whether workers may be forked from a process that has already imported torch."""

    def hardware(self, found: Hardware, enclosing: World | None) -> Hardware:
        """Adds what torch cannot detect. `enclosing` is the World of the launch that this code runs in, if any."""
        return found

    def plan(self, request: Request) -> Plan:
        """Decides whether this process starts ranks or is one."""
        if request.cluster is None or request.cluster.per_node:
            note = f", with {len(request.devices)} on each node" if request.cluster else ""
            return request.start("processes", note)
        return request.join()

    def worker_count(self, plan: Plan) -> int:
        """How many worker processes this node starts. Raises SetupError if they could not run."""
        return len(plan.devices)

    def run_ranks(self, plan: Plan, task: RankCall) -> dict[int, Any]:
        """Runs the ranks that live in this process, and returns their results by rank."""
        world = self.connect(plan.needs, plan.devices[0], task.timeout)
        comm.set_current(world)
        return {world.rank: task.fn(task.parts)}

    def join(self, plan: Plan, timeout: float) -> World:
        """The World of a process that is itself one rank of the plan."""
        process_group.link_to_agent()
        if plan.cluster is None or (plan.cluster.size == 1 and job.info is None):
            return process_group.alone(plan, timeout)
        info, current = find_rank(plan, plan.cluster, timeout), comm.current()
        if current is not None and current.device.type == plan.device_kind and not plan.listed:
            device = current.device
        else:
            device = process_group.device_of(plan, info.local_rank)
        world = self.connect(plan.needs, device, timeout)
        if current is None:
            comm.set_current(world)
        return world

    def rendezvous(self, plan: Plan, cluster: Cluster, timeout: float) -> RankInfo:
        """Waits for the launcher's other processes, and sets `job.store`."""
        job.prefix, info = process_group.barrier(cluster, timeout, card=process_group.bound_card(plan))
        return info

    def open_world(
        self, store: dist.Store, info: RankInfo, device: torch.device, transport: str, timeout: float
    ) -> World:
        """Connects to the other processes over a new transport."""
        return comm.connect(
            store,
            rank=info.rank,
            size=info.size,
            local_rank=info.local_rank,
            local_size=info.local_size,
            node_rank=info.node_rank,
            device=device,
            transport=transport,
            timeout=timeout,
            loopback=info.loopback,
        )

    def connect(self, needs: Needs, device: torch.device, timeout: float) -> World:
        """The World of the job's processes, opened once for each transport and device. Needs `job.info`."""
        assert job.info is not None
        process_group.pin(device)
        for (transport, where), world in job.worlds.items():
            if where == device and needs.transport in ("auto", transport, comm.transport_name(world)):
                comm.set_timeout(world, timeout)
                break
        else:
            world = self.open_world(job.new_store(), job.info, device, needs.transport, timeout)
            job.worlds[needs.transport, device] = world
        if needs.process_group and not dist.is_initialized():
            process_group.init_default_group(job.new_store(), job.info, device, timeout)
        return world


def backend_named(*names: str | None) -> Backend:
    """The back end that serves the first of these names that has one, or else the default."""
    package = next((_PACKAGES[name] for name in names if name in _PACKAGES), None)
    return registry.backend(f"{package}.runtime").BACKEND if package else Backend()


def backend_for(needs: Needs) -> Backend:
    return backend_named(needs.device_kind, needs.replicas, needs.transport)


def make_plan(
    devices: Devices,
    needs: Needs,
    nodes: int | None,
    environ: Mapping[str, str],
    hardware: Hardware,
    inside: Cluster | None = None,
) -> Plan:
    """A pure function. `inside` is a job that this process is in but the environment does not show, as in launch()."""
    request = read_request(devices, needs, nodes, environ, hardware, inside)
    if inside and inside.launcher == "threads":
        return request.join()
    return backend_for(request.needs).plan(request)


def find_rank(plan: Plan, cluster: Cluster, timeout: float) -> RankInfo:
    """This process's place in the launcher's job. The first call waits for the job's other processes."""
    if job.info is None:
        if cluster.launcher == "torchrun":
            exit_with_parent()
            process_group.link_to_agent()
        job.info = backend_named(cluster.launcher).rendezvous(plan, cluster, timeout)
        process_group.divide_cores(job.info.sharing_cores)
    return job.info
