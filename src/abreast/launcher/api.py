"""Running a function on every rank of a plan."""

from __future__ import annotations

import contextlib
import logging
import os
import warnings
from collections.abc import Callable, Collection
from typing import Any

from torch.utils.data import DataLoader, Dataset

from abreast import comm
from abreast.errors import AbreastWarning, SetupError, check_count
from abreast.launcher import process_group, serialization, settings, threads, warm_start, worker
from abreast.launcher.plan import Devices, Plan
from abreast.launcher.process_group import DEFAULT_TIMEOUT
from abreast.launcher.rendezvous import RankInfo
from abreast.launcher.signals import catching_signals, leave_interrupted, state
from abreast.launcher.worker_group import WorkerGroup
from abreast.strategies.needs import Needs


def launch(
    fn: Callable[..., Any],
    *args: Any,
    devices: Devices = "auto",
    strategy: Any = "auto",
    timeout: float = DEFAULT_TIMEOUT,
) -> list[Any]:
    """Calls `fn(*args)` on every rank, and returns each rank's value in a list.

    Inside, `abreast.world()` is that rank's World. Under a launcher such as torchrun, the ranks are the launcher's.
    """
    if not callable(fn):
        raise TypeError(f"launch() takes a function and then its arguments, not a {type(fn).__name__} first.")
    if isinstance(timeout, bool) or not isinstance(timeout, (int, float)) or not 0 < timeout < 1e9:
        raise ValueError(f"timeout must be a positive number of seconds below 1e9, not {timeout!r}.")
    plan = process_group.plan_for(devices, needs_of(strategy))
    if not plan.starts:
        world = process_group.join(plan, timeout=timeout)
        with comm.using(world):
            result = fn(*args)
        comm.check_device_results(world)
        return world.all_gather_object(result) if world.size > 1 else [result]
    warm_start.expect_optimizers()
    parts = {"fn": fn, **{f"args[{index}]": value for index, value in enumerate(args)}}
    data = [key for key, value in parts.items() if isinstance(value, (Dataset, DataLoader))]
    if plan.cluster is None:
        return run_workers(plan, _call, parts, timeout=timeout, keep_shared=data)
    return run_workers(plan, _call_and_gather, parts, timeout=timeout, keep_shared=data)[0]


def needs_of(strategy: Any) -> Needs:
    if isinstance(strategy, str) and strategy == "auto":
        return Needs("auto")
    from abreast.strategies import resolve

    return resolve(strategy).needs


def _call(parts: dict[str, Any]) -> Any:
    world = process_group.world()
    result = parts["fn"](*(parts[f"args[{index}]"] for index in range(len(parts) - 1)))
    comm.check_device_results(world)
    return result


def _call_and_gather(parts: dict[str, Any]) -> list[Any] | None:
    world = process_group.world()
    results = world.all_gather_object(_call(parts))
    return results if world.local_rank == 0 else None


def to_caller(message: Any) -> None:
    """Hands a message to the `on_message` of the `run_workers` that started this rank."""
    if (deliver := threads.here.on_message or worker.link.on_message) is not None:
        deliver(message)


def run_workers(
    plan: Plan,
    fn: Callable[[dict[str, Any]], Any],
    parts: dict[str, Any],
    *,
    timeout: float = DEFAULT_TIMEOUT,
    on_message: Callable[[Any], None] | None = None,
    restarts: int = 0,
    keep_shared: Collection[str] = (),
) -> list[Any]:
    """Runs `fn(parts)` on each of this node's ranks, and returns their results by local rank.

    A signal is passed on to the workers. If the caller is catching signals, so are they, from their start; if not, the
    call raises KeyboardInterrupt or SystemExit once they have ended.
    """
    check_count("restarts", restarts, least=0)
    if restarts and (plan.workers == "threads" or plan.cluster):
        raise SetupError("restarts= serves worker processes on one node. Elsewhere use `abreast run --restarts`.")
    if plan.workers == "threads":
        return threads.run_in_threads(process_group.thread_worlds(plan, timeout), fn, parts, keep_shared, on_message)
    if not hasattr(os, "fork"):
        raise SetupError("Workers are started on Linux and macOS only. Use `abreast run`, strategy 'dp', or WSL.")
    if plan.needs.transport == "horovod":
        from abreast.launcher import horovod

        horovod.check()
    if plan.workers == "processes":
        warm_start.warm_up()
    catching = state.active is not None
    with contextlib.closing(serialization.serialize({**parts, "": fn}, shared=keep_shared)) as payload:
        orders = _orders(plan, payload.manifest, timeout, catching, tuple(keep_shared))
        with catching_signals() as signals:
            for attempt in range(restarts + 1):
                group = WorkerGroup([order._replace(restarts=attempt) for order in orders], payload, on_message)
                if attempt == restarts:
                    group.on_unpacked = payload.close  # frees the copy of the model that they were made from
                group.run(signals)
                cause = group.cause
                if cause is None or not cause.died or signals.received or attempt == restarts:
                    break
                warnings.warn(f"{cause.text} Restart {attempt + 1} of {restarts}.", AbreastWarning, stacklevel=2)
    if cause is not None and not (signals.received and (cause.died or not catching)):
        raise cause.error()
    if group.interrupted or cause is not None or (signals.received and not catching):
        leave_interrupted(group.interrupted or signals.received, saved=False, is_main=False)
    return [result for index in sorted(group.results) for result in group.results[index]]


def _orders(
    plan: Plan, manifest: serialization.Manifest, timeout: float, catching: bool, shared: tuple[str, ...]
) -> list[worker.WorkerSpec]:
    count, cluster = len(plan.devices), plan.cluster
    if plan.workers == "xla":
        from abreast.launcher import xla

        count = xla.layout()[0]
    prefix, node, store = "", RankInfo(0, 1, 0, 1, 0, loopback=True), None
    if cluster is not None:
        prefix, node = process_group.gather(cluster, timeout, workers=count)
        assert cluster.address is not None
        store = (cluster.address, cluster.port)
    switches, generators = settings.read_switches(), settings.read_generators()
    return [
        worker.WorkerSpec(
            info=RankInfo(node.rank * count + index, node.size * count, index, count, node.rank, node.loopback),
            device=plan.devices[index],
            needs=plan.needs,
            store=store,
            prefix=prefix,
            timeout=timeout,
            restarts=0,
            threads=process_group.threads_each(count * node.sharing_cores),
            catching=catching,
            forwards_logs=bool(logging.root.handlers),
            switches=switches,
            generators=generators,
            manifest=manifest,
            shared=shared,
        )
        for index in range(count)
    ]
