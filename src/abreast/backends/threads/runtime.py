"""Planning and running ranks as threads of the calling process."""

from __future__ import annotations

import threading
from typing import Any

import torch

from abreast import comm
from abreast.backends.threads.replicas import replicate
from abreast.backends.threads.transport import thread_worlds
from abreast.comm import World
from abreast.errors import SetupError
from abreast.launcher import process_group, trials
from abreast.launcher.backend import Backend, RankCall, find_rank
from abreast.launcher.failures import Failure, cause_among
from abreast.launcher.plan import Plan, Request
from abreast.launcher.process_group import this_thread
from abreast.launcher.signals import signal_behind

STRAGGLER_WAIT = 2.0


class ThreadsBackend(Backend):
    def plan(self, request: Request) -> Plan:
        name, cluster = request.needs.name, request.cluster
        if request.needs.replicas == "threads" and cluster and cluster.size > 1:
            raise SetupError(
                f"Strategy {name!r} is one process, but {cluster.launcher} has {cluster.size} ({cluster.source}). "
                "Use 'ddp2' for threads inside each process, or 'ddp'."
            )
        if cluster and request.kind != "cpu" and (cluster.local_size or 1) > 1:
            raise SetupError(
                f"Strategy {name!r} drives a node's accelerators from one process, but {cluster.launcher} "
                f"started {cluster.local_size} on this node. Start one, or use 'ddp'."
            )
        return request.start("threads")

    def run_ranks(self, plan: Plan, task: RankCall) -> dict[int, Any]:
        """The first rank runs in the calling thread, on the caller's own parts. The others run on copies."""
        with trials.shared_by_threads() as dispatcher:
            return self._run_threads(plan, task, dispatcher)

    def _run_threads(self, plan: Plan, task: RankCall, dispatcher: trials.Dispatcher) -> dict[int, Any]:
        worlds = self.worlds(plan, task.timeout)
        replicas = [task.parts, *(replicate(task.parts, task.shared) for _ in worlds[1:])]
        results: dict[int, Any] = {world.rank: None for world in worlds}
        errors: dict[int, BaseException] = {}
        before, grad, one_at_a_time = torch.get_num_threads(), torch.is_grad_enabled(), threading.RLock()
        threads_each = process_group.threads_each(len(worlds))

        def deliver(message: Any) -> None:
            if task.on_message is not None:
                with one_at_a_time, trials.dispatching(None):  # loggers are the caller's
                    task.on_message(message)

        def run(index: int) -> None:
            world, outer = worlds[index], getattr(this_thread, "on_message", None)
            try:
                this_thread.on_message = deliver
                torch.set_num_threads(threads_each)
                self.pin(world.device)
                # On autograd's own threads, a backward pass would see another rank's world and default device.
                backward_here = torch.autograd.set_multithreading_enabled(False)
                with backward_here, comm.using(world), torch.set_grad_enabled(grad), trials.dispatching(dispatcher):
                    results[world.rank] = task.fn(replicas[index])
                comm.announce_finished(world)
            except BaseException as error:
                errors[world.rank] = error
                if not signal_behind(error):
                    comm.abort(world, f"rank {world.rank} raised {type(error).__name__}")
            finally:
                this_thread.on_message = outer

        others = [
            threading.Thread(target=run, args=(i,), name=f"rank {worlds[i].rank}", daemon=True)
            for i in range(1, len(worlds))
        ]
        try:
            for thread in others:
                thread.start()
            run(0)
            for thread in others:
                while thread.is_alive() and not errors:
                    thread.join(0.1)
                thread.join(STRAGGLER_WAIT)  # a thread cannot be killed; one that is stuck ends at its next collective
        except BaseException:
            comm.abort(worlds[0], "the caller was interrupted")
            raise
        finally:
            torch.set_num_threads(before)
            if not any(thread.is_alive() for thread in others):
                for world in worlds:
                    comm.close(world)
        errors = dict(errors)  # a straggler may still add to it
        for error in errors.values():
            if isinstance(error, KeyboardInterrupt) or signal_behind(error):
                raise error
        if errors:
            raise cause_among([Failure.of(rank, error) for rank, error in errors.items()]).error()
        return results

    def worlds(self, plan: Plan, timeout: float) -> list[World]:
        """A World for each of this process's threads, joined with those of the job's other processes."""
        return thread_worlds(plan.devices, across=self.across(plan, timeout), timeout=timeout)

    def across(self, plan: Plan, timeout: float) -> World | None:
        """The World whose ranks are the job's processes, if there are several."""
        if plan.cluster is None or plan.cluster.size == 1:
            return None
        find_rank(plan, plan.cluster, timeout)
        return self.connect(plan.needs, plan.devices[0], timeout)

    def pin(self, device: torch.device) -> None:
        """Makes the device the calling thread's default."""
        process_group.pin(device)


BACKEND = ThreadsBackend()
