"""Making a plan for this process, and then joining its ranks or starting them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from torch.utils.data import DataLoader, Dataset, get_worker_info

from abreast import comm
from abreast.comm import World
from abreast.errors import SetupError, check_count
from abreast.launcher import early_errors, process_group, slurm
from abreast.launcher.backend import RankCall, backend_for, backend_named, make_plan
from abreast.launcher.environment import Cluster, detect, detection_is_on
from abreast.launcher.guards import watching_guards
from abreast.launcher.plan import CPU, Devices, Hardware, Plan, parse_devices
from abreast.launcher.process_group import DEFAULT_TIMEOUT, job
from abreast.launcher.serialization.sources import note_running_imports
from abreast.launcher.worker_group import run_in_workers
from abreast.strategies.needs import Needs

if TYPE_CHECKING:
    from abreast.strategies.base import Strategy

T = TypeVar("T")


def launch(
    fn: Callable[..., T],
    *args: Any,
    devices: Devices = "auto",
    strategy: str | Strategy | Needs = "auto",
    timeout: float = DEFAULT_TIMEOUT,
) -> list[T]:
    """Calls `fn(*args)` on every rank, and waits for all of them.

    Inside `fn`, `abreast.world()` is that rank's World. With one device, or under a launcher such as torchrun, `fn`
    runs in this process. Otherwise workers are started for the call. The script needs no main guard.

    Args:
        fn: The function to run. It may be a lambda, or be defined in the script or a notebook.
        *args: Its arguments. Workers get copies, but share the memory of a Dataset or a DataLoader.
        devices: "auto", a count, a kind such as "cuda", or a list such as ["cuda:0", "cuda:2"].
        strategy: A strategy or its name. It decides whether ranks are processes or threads, and what connects them.
        timeout: The seconds that a rank waits for the others, at the start and in each collective.

    Returns:
        Each rank's return value, in the order of the ranks.

    Raises:
        WorkerError: A worker raised or died. If it raised, the error is also an instance of the original class.
    """
    if not callable(fn):
        raise TypeError(f"launch() takes a function and then its arguments, not a {type(fn).__name__} first.")
    process_group.check_timeout("timeout", timeout, ValueError)
    plan = plan_for(devices, _needs_of(strategy))
    if not plan.starts:
        joined = join(plan, timeout=timeout)
        with comm.using(joined), comm.watching(joined, working=False), watching_guards(joined):
            result = fn(*args)
        comm.check_device_results(joined)
        return joined.all_gather_object(result) if joined.size > 1 else [result]
    parts = {"fn": fn, **{f"args[{index}]": value for index, value in enumerate(args)}}
    data = [key for key, value in parts.items() if isinstance(value, (Dataset, DataLoader))]
    if plan.cluster is None:
        return run_workers(plan, _call, parts, timeout=timeout, keep_shared=data)
    return run_workers(plan, _call_and_gather, parts, timeout=timeout, keep_shared=data)[0]


def _needs_of(strategy: str | Strategy | Needs) -> Needs:
    if isinstance(strategy, Needs):
        return strategy
    if isinstance(strategy, str) and strategy == "auto":  # spares the import of the strategies
        return Needs("auto")
    from abreast.strategies import resolve

    return resolve(strategy).needs


def _call(parts: dict[str, Any]) -> Any:
    here = world()
    result = parts["fn"](*(parts[f"args[{index}]"] for index in range(len(parts) - 1)))
    comm.check_device_results(here)
    return result


def _call_and_gather(parts: dict[str, Any]) -> list[Any]:
    """Every node's caller gets the results of all ranks, from its first worker."""
    here = world()
    results = here.all_gather_object(_call(parts))
    return results if here.local_rank == 0 else []


def _watched(fn: Callable[[dict[str, Any]], Any], parts: dict[str, Any]) -> Any:
    """Names a stall of this rank. The function of a `launch` may compute for as long as it likes."""
    with comm.watching(world(), working=fn not in (_call, _call_and_gather)), watching_guards(world()):
        return fn(parts)


def world() -> World:
    """The World of the calling rank: its rank, the number of ranks, its device, and the collectives.

    Under a launcher such as torchrun, the first call joins the job and waits for its other processes.

    Returns:
        Inside `launch` or a Trainer's step, that rank's World. Under a launcher, this process's World; if each node
        starts its own workers, its ranks are the nodes. Anywhere else, a World of size 1.
    """
    if (current := comm.current()) is not None:
        return current
    plan = plan_for("auto", Needs("auto"), nodes=job.nodes if "NODE_RANK" in os.environ else None)
    if plan.cluster is None:
        return comm.alone(CPU if plan.needs.device_kind else plan.devices[0])  # a back end's device stays closed
    if get_worker_info() is not None:
        raise SetupError("A DataLoader's worker cannot join the job. Call abreast.world() before making the dataset.")
    if plan.starts:
        plan = replace(plan, needs=Needs(), workers=None, device_kind="cpu", devices=(CPU,))
    return join(plan)


def plan_for(devices: Devices, needs: Needs, *, nodes: int | None = None) -> Plan:
    """The plan for `devices` and a strategy's needs, given this host's hardware and the job that this process is in."""
    hardware, current = process_group.find_hardware(), comm.current()
    inside = enclosing = None
    if current is None:
        with contextlib.suppress(SetupError):  # the plan may fail on this node alone, as when it lacks a device
            early_errors.tell_at_exit(detect(os.environ, nodes))
    if current is not None and (job.is_worker or comm.shares_process(current)):
        enclosing, name = current, "threads" if comm.shares_process(current) else "launch"
        inside = Cluster(
            name, f"{current.size} ranks", current.rank, current.size, current.local_rank, current.local_size
        )
        if isinstance(devices, int) or devices == "auto":  # the launch's own devices, which may share a card
            count = max(hardware.count, current.local_size)
            hardware = Hardware() if current.device.type == "cpu" else replace(hardware, count=count)
    elif process_group.has_user_group():
        inside = process_group.user_cluster()
    elif current is not None and current.size == 1 and job.info is None and devices in ("auto", 1):
        on_xla = "xla" in (current.device.type, needs.device_kind)
        devices = devices if on_xla else [current.device]  # inside a launch on one device, no other is used
    kinds = hardware.kind, needs.device_kind, parse_devices(devices, hardware).kind
    hardware = backend_named(enclosing.device.type if enclosing else None, *kinds).hardware(hardware, enclosing)
    job.nodes = nodes or job.nodes
    plan = make_plan(devices, needs, nodes, os.environ, hardware, inside)
    if enclosing is None:
        early_errors.tell_at_exit(plan.cluster)
    if plan.is_main and enclosing is None and detection_is_on(os.environ):
        slurm.check_warning_signal()
    return plan


def join(plan: Plan, *, timeout: float = DEFAULT_TIMEOUT) -> World:
    """The World of a plan that starts nothing. Joining is collective, and happens once per transport and device."""
    note_running_imports()
    cluster, current = plan.cluster, comm.current()
    if current is not None and cluster and (cluster.launcher == "threads" or current.device.type == "xla"):
        if plan.needs.process_group or plan.needs.transport not in ("auto", comm.transport_name(current)):
            raise SetupError(f"Strategy {plan.strategy!r} needs a process per rank, but these ranks are threads.")
        return current
    return backend_for(plan.needs).join(plan, timeout)


def run_workers(
    plan: Plan,
    fn: Callable[[dict[str, Any]], Any],
    parts: dict[str, Any],
    *,
    timeout: float = DEFAULT_TIMEOUT,
    on_message: Callable[[Any], None] | None = None,
    restarts: int = 0,
    keep_shared: Collection[str] = (),
    uses_compiler: bool = True,
) -> list[Any]:
    """Runs `fn(parts)` on each of this node's ranks, and returns their results by local rank.

    A signal is passed on to the workers. If the caller is catching signals, so are they, from their start; if not, the
    call raises KeyboardInterrupt or SystemExit once they have ended.
    """
    check_count("restarts", restarts, least=0)
    if restarts and (plan.workers == "threads" or plan.cluster):
        raise SetupError("restarts= serves worker processes on one node. Elsewhere use `abreast run --restarts`.")
    task = RankCall(partial(_watched, fn), parts, tuple(keep_shared), on_message, timeout, uses_compiler)
    with early_errors.failing_together(plan, timeout):
        if plan.workers != "threads":
            return run_in_workers(plan, task, restarts)
        early_errors.meet_before_threads(plan, timeout)
        return list(backend_for(plan.needs).run_ranks(plan, task).values())
