"""Telling a job's other processes of an error that comes before they meet, or they would wait until the timeout.

The process that has failed comes to the next meeting all the same, and brings its error.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Iterator

import torch.distributed as dist

from abreast.comm import stalls
from abreast.errors import CollectiveError
from abreast.launcher import process_group, rendezvous
from abreast.launcher.backend import backend_for, find_rank
from abreast.launcher.environment import BY_HAND, Cluster
from abreast.launcher.plan import Plan
from abreast.launcher.process_group import job
from abreast.launcher.rendezvous import RankInfo

SAY_AFTER = 2.0
LAST_WAIT = 120.0
"""The seconds that a script which has crashed waits for the others. It has no call's timeout to go by."""


def _nodes_of(plan: Plan) -> Cluster | None:
    """The plan's cluster, if each of its processes starts ranks of its own."""
    cluster = plan.cluster
    return cluster if plan.starts and cluster and cluster.size > 1 and not job.is_worker else None


@contextlib.contextmanager
def failing_together(plan: Plan, timeout: float) -> Iterator[None]:
    """Surrounds a call of `run_workers`. If an error keeps this node from starting its ranks, the others raise too."""
    if (cluster := _nodes_of(plan)) is not None and plan.workers == "threads":
        find_rank(plan, cluster, timeout)  # this process will hold ranks, and must agree with the others on `attempt`
    before = job.meetings
    try:
        yield
    except Exception as error:
        if cluster is not None and job.meetings == before:
            notice = threading.Timer(SAY_AFTER, stalls.say, [f"{_headline(error)}\n{_waiting(timeout)}"])
            notice.start()
            try:
                with contextlib.suppress(RuntimeError):  # the meeting raises here too
                    if plan.workers == "threads":
                        meet_before_threads(plan, timeout, _headline(error))
                    else:
                        process_group.barrier(cluster, timeout, failure=_headline(error))
            finally:
                notice.cancel()
        raise


@contextlib.contextmanager
def telling_workers(plan: Plan, prefix: str) -> Iterator[None]:
    """Surrounds the life of this node's workers. If they fail before they connect, the other nodes' stop waiting."""
    try:
        yield
    except Exception as error:
        if plan.cluster is not None and job.store is not None:
            with contextlib.suppress(RuntimeError):
                failure = rendezvous.first_failure({plan.cluster.rank: _headline(error)}, "node")
                rendezvous.announce(job.store, f"{prefix}/failed", str(failure), lingers=plan.is_main)
        raise


def wait_for_workers(store: dist.Store, prefix: str, info: RankInfo, timeout: float) -> None:
    """In a worker that has loaded its task, waits until those of all nodes have."""
    store.set(f"{prefix}/loaded/{info.rank}", "")
    store.add(f"{prefix}/loaded", 1)

    def poll() -> bool | None:
        if store.add(f"{prefix}/loaded", 0) == info.size:
            return True
        if store.check([f"{prefix}/failed"]):
            raise CollectiveError(store.get(f"{prefix}/failed").decode())
        return None

    def absent() -> str:
        late = (rank for rank in range(info.size) if not store.check([f"{prefix}/loaded/{rank}"]))
        return f"{rendezvous.name_ranks(late)} did not start"

    workers = Cluster("workers", f"{info.size} ranks", info.rank, info.size)
    rendezvous.wait(poll, absent, workers, max(timeout, 30.0))  # a short timeout is not meant for imports


def meet_before_threads(plan: Plan, timeout: float, failure: str = "") -> None:
    """Processes whose ranks are threads share a World, which can also say what a missing one is doing."""
    if _nodes_of(plan) is not None:
        job.meetings += 1
        processes = backend_for(plan.needs).connect(plan.needs, plan.devices[0], timeout)
        if failed := rendezvous.first_failure(dict(enumerate(processes.all_gather_object(failure))), "node"):
            raise CollectiveError(failed)


def tell_at_exit(cluster: Cluster | None) -> None:
    """Has the script's end reported to the other processes, unless their launcher would end them."""
    atexit.unregister(_tell_of_exit)
    if cluster and cluster.size > 1 and (cluster.per_node or cluster.launcher in ("srun", BY_HAND)):
        atexit.register(_tell_of_exit, cluster, os.getpid())


def _tell_of_exit(cluster: Cluster, pid: int) -> None:
    if pid != os.getpid() or process_group.has_user_group():
        return
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    failure = _headline(error) if isinstance(error, Exception) else ""
    with contextlib.suppress(RuntimeError, KeyboardInterrupt):
        if failure and not job.meetings:
            stalls.say(_waiting(LAST_WAIT))
            process_group.barrier(cluster, LAST_WAIT, failure=failure)
        elif cluster.per_node and job.store is not None:  # without waiting, since the others may have finished
            how = f"with {failure}" if failure else "without making this call. Every node must make the same calls."
            text = f"node {cluster.rank} has ended {how}"
            rendezvous.announce(job.store, rendezvous.ENDED, text, lingers=bool(failure) and cluster.rank == 0)


def _waiting(seconds: float) -> str:
    return f"Waiting up to {seconds:g} s for the rest of the job, to tell it of this error."


def _headline(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")[:2000].encode(errors="replace").decode()
