"""What `abreast run` does on each node: its agent runs the script in rounds, until the job has finished or failed.

Each agent keeps publishing its status and acts on those that it hears, so no message can be missed. The leader hears
all nodes. The others hear only the leader, until it falls silent.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import signal
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from abreast.checkpoint.locking import LOCK_PATIENCE
from abreast.errors import SetupError, WorkerError
from abreast.launcher import heartbeats, local_ranks, rendezvous
from abreast.launcher.environment import ATTEMPT, restarts_by_launcher
from abreast.launcher.failures import Failure
from abreast.launcher.local_ranks import LocalRanks
from abreast.launcher.membership import (
    ON_BROKEN_COLLECTIVE,
    Exit,
    Node,
    Round,
    Status,
    Stop,
    Verdict,
    has_quorum,
    latest_rounds,
    name_nodes,
    number_of,
)
from abreast.launcher.roster import Roster
from abreast.launcher.signals import CAUGHT
from abreast.launcher.source_digests import Sources, edited

LAST_CALL = 5.0
"""How long a job that has enough nodes for its first round waits for more."""
SETTLE = 1.0
"""The same for later rounds. It also keeps the ranks of a dying node from being taken for a failure of the script."""
TICK = 0.05

_FATAL = tuple(getattr(signal, name) for name in ("SIGHUP", "SIGQUIT", "SIGBREAK") if hasattr(signal, name))
_CHANGES: tuple[Stop, ...] = ("lost", "left", "joined")


@dataclass(frozen=True)
class Nodes:
    least: int = 1
    most: int = 1
    rank: int | None = 0
    address: str = "127.0.0.1"
    port: int = 0

    @property
    def elastic(self) -> bool:
        return self.least < self.most

    @property
    def option(self) -> str:
        return f"--nodes {self.least}:{self.most}" if self.elastic else f"--nodes {self.most}"


def run_node(
    command: Sequence[str], script: str | None, processes: int, nodes: Nodes, *, restarts: int, timeout: float
) -> int:
    """Runs the command on this node's processes. Returns 0, or 128 plus the signal that interrupted the job."""
    if local_ranks.WINDOWS and nodes.most > 1 and (restarts or nodes.elastic):
        raise SetupError(
            "On Windows several nodes can have neither --restarts nor a range of --nodes: it has no signal on which "
            "their ranks would save and stop. Give a fixed number of nodes and no --restarts, or use WSL."
        )
    with tempfile.TemporaryDirectory(prefix="abreast-") as folder, local_ranks.reaper(folder) as reaper:
        agent = _Agent(command, Sources(script), processes, nodes, restarts, timeout, Path(folder), reaper)
        code, error = agent.run()
    if error:
        raise (SetupError if code == 2 else WorkerError)(error)
    return code


def refuse_node(command: Sequence[str], nodes: Nodes, reason: str, *, timeout: float) -> None:
    """Ends the job on the other nodes, which would wait for this one. A range of nodes goes on without it."""
    if nodes.most == 1 or nodes.elastic:
        return
    _say(f"{reason} Waiting up to {timeout:g} s to tell the other nodes.")
    with tempfile.TemporaryDirectory(prefix="abreast-") as folder, contextlib.suppress(SetupError):
        agent = _Agent(command, Sources(None), 1, nodes, 0, timeout, Path(folder), None)
        agent.roster.update(fault=reason)
        agent.run()


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may be gone
        print(f"abreast run: {text}", file=sys.stderr, flush=True)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


class _Agent:
    def __init__(
        self,
        command: Sequence[str],
        sources: Sources,
        processes: int,
        nodes: Nodes,
        restarts: int,
        timeout: float,
        folder: Path,
        reaper: IO[str] | None,
    ) -> None:
        self.command, self.sources, self.nodes, self.restarts, self.timeout = command, sources, nodes, restarts, timeout
        self.folder, self.reaper = folder, reaper
        listener = heartbeats.listen((nodes.address, nodes.port), nodes.rank) if nodes.most > 1 else None
        port = listener.getsockname()[1] if listener else nodes.port
        node = Node(uuid.uuid4().hex, nodes.rank, nodes.address, port, processes)
        at_address, digest = port == nodes.port, hashlib.sha256(repr(command[1:]).encode()).hexdigest()[:16]
        me = Status(node, nodes.option, at_address, digest if at_address else None)
        self.heartbeats = heartbeats.Heartbeats(me, listener)
        self.roster = Roster(me, self.heartbeats, (nodes.address, nodes.port))
        self.roster.update(resumes=bool(restarts_by_launcher(os.environ)))
        self.ranks = LocalRanks(folder / "none", sources, reaper)
        self.store: object = None
        self.signals: list[int] = []

        self.checked: set[str] = set()
        """The rounds with whose code this node's has been compared."""
        self.company: tuple[set[str], int] = set(), 0
        """The leader's followers, and how many nodes have ended."""
        self.changed_at = self.busy_at = 0.0
        """When that last changed, and when the job last had running ranks."""
        self.said_waiting = False

    @property
    def now(self) -> float:
        return self.heartbeats.awake

    @property
    def me(self) -> Status:
        return self.roster.me

    def run(self) -> tuple[int, str]:
        with self._recording_signals(), contextlib.closing(self.heartbeats):
            try:
                while (outcome := self._tick()) is None:
                    time.sleep(TICK)
                self.roster.take_leave()
            finally:
                self.ranks.close()
        return outcome

    @contextlib.contextmanager
    def _recording_signals(self) -> Iterator[None]:
        numbers = [*CAUGHT, *(number for number in _FATAL if signal.getsignal(number) != signal.SIG_IGN)]  # nohup
        handlers = {number: signal.signal(number, lambda number, _: self.signals.append(number)) for number in numbers}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def _tick(self) -> tuple[int, str] | None:
        """Returns this node's exit code and error, once it has them."""
        roster = self.roster
        # A fixed job without restarts cannot go on without a node, so it sits out a cut link as long as its ranks do.
        roster.listen(0.0 if self.nodes.elastic or self.restarts or self.me.stops else self.timeout)
        leader = roster.leader()
        # The leader may have said its last word and ended since the last tick.
        former = roster.heard[self.me.leader.id] if self.me.leader else leader
        if refusal := self._refusal(leader):
            return 2, refusal
        roster.update(leader=leader.node)
        roster.call(leader)
        if (round_ := self.me.round) is not None:
            self._watch_ranks(round_)
            self._watch_nodes(round_, leader)
            self._admit(round_)
            self._stop_ranks(round_)
        outcome = None
        if not self.ranks.running:
            if self.signals:
                return 128 + self.signals[0], ""
            if number := self.me.signal or former.signal:
                _say(f"the job was interrupted by {signal.Signals(number).name} on another node.")
                return 128 + number, ""
            if verdict := former.verdict or leader.verdict:
                return verdict.code, verdict.error
            if leader.node.id == self.me.node.id:
                outcome = self._lead()
            else:
                self._follow(leader)
        outcome = outcome or self._wait(leader)
        self.heartbeats.publish(self.me)
        return outcome

    def _refusal(self, leader: Status) -> str | None:
        """Why this node cannot join the leader's job, which goes on without it."""
        me = self.me
        if me.state == "running" or leader.round is None or leader.round.id in self.checked:
            return None
        if me.fault:
            return me.fault
        self.checked.add(leader.round.id)
        if leader.round.place_of(me.node) is not None:
            return None
        if leader.option != me.option:
            return f"This node has {me.option}, but the job at {self._where()} has {leader.option}."
        if paths := edited(leader.sources):
            return (
                f"This node cannot join, because {', '.join(paths)} is not what the job began with. Undo the edit, "
                "or stop the job and start it again with resume=True."
            )
        return None

    def _where(self) -> str:
        return f"{self.nodes.address}, port {self.nodes.port}"

    # During a round

    def _stop(self, kind: Stop, text: str) -> None:
        if kind not in self.me.stops:
            self.roster.update(stops={**self.me.stops, kind: text})

    def _watch_ranks(self, round_: Round) -> None:
        ranks, me = self.ranks, self.me
        if me.state != "running":
            return
        for number, times in Counter(self.signals[:]).items():
            ranks.send(number, times)
        if self.signals.count(signal.SIGINT) > 1:
            ranks.kill()
        if self.signals:
            goes_on = self.nodes.elastic or (self.nodes.most > 1 and round_.restarts < self.restarts)
            if goes_on and self.signals[0] in (signal.SIGTERM, *_FATAL):
                self._stop("left", f"{me.node.name} left on {signal.Signals(self.signals[0]).name}")
            else:
                self.roster.update(signal=me.signal or self.signals[0])
        ranks.poll()
        for _, rank, code in ranks.exits:
            self._stop("interrupted" if code - 128 in CAUGHT else "failed", Failure.of_death(rank, code).text)
        self.roster.update(
            state="running" if ranks.running else "done" if ranks.finished == me.node.processes else "waiting",
            ending=ranks.finished > 0,
            exit=min(ranks.exits, default=None),
            left=min(ranks.left, default=None),
            resumes=me.resumes or ranks.resumes,
            sources=self.sources.hashes,
        )

    def _watch_nodes(self, round_: Round, leader: Status) -> None:
        """The round's first node watches all the others, and they watch it."""
        me = self.me
        for node in round_.nodes[1:] if me.place == 0 else round_.nodes[:1]:
            other = self.roster.heard.get(node.id)
            if other is not None and other.is_in(round_):
                self.roster.update(stops={**other.stops, **self.me.stops}, signal=self.me.signal or other.signal)
                is_through = other.state == "done" or (other.state == "waiting" and bool(other.stops or other.signal))
                present = node.id in self.roster.alive or is_through
            else:  # it may still be on its way in
                on_its_way = other is not None and other.follows(me.node) and number_of(other.round) < round_.number
                present = node.id in self.roster.alive and on_its_way
            if not present:
                why = "its `abreast run` has ended" if node.id in self.roster.ended else "it does not answer"
                self._stop("lost", f"{node.name} is lost ({why})")
        if leader.confirmed and leader.confirmed.number >= round_.number and leader.confirmed.id != round_.id:
            self._stop("lost", "the job has gone on without this node")
        entered = self.roster.entered(round_)
        if len(entered) == len(round_.nodes) or any(not status.pending for status in entered):
            self.roster.update(confirmed=round_, pending=())

    def _admit(self, round_: Round) -> None:
        """Stops the round for a newcomer, unless it is full or has begun to finish."""
        if self.me.place or self.me.stops or not self.ranks.running or len(round_.nodes) == self.nodes.most:
            return
        if not any(status.ending for status in self.roster.entered(round_)):
            idle = [each.node for each in self.roster.followers() if each.state != "running"]
            if new := [node for node in idle if round_.place_of(node) is None]:
                self._stop("joined", f"{name_nodes(new)} joined")

    def _stop_ranks(self, round_: Round) -> None:
        me, ranks = self.me, self.ranks
        if not ranks.running or not (me.stops or me.signal):
            return
        if "lost" in me.stops:
            ranks.abort(f"{me.stops['lost']}.", {node.host for node in round_.nodes})
        elif "failed" in me.stops:
            ranks.abort(me.stops["failed"])
        if me.signal:
            ranks.send(me.signal)
        ranks.ask_to_stop(self.now)
        if me.stops.keys() - {"interrupted"} or not me.signal:  # after a signal alone they get as long as they need
            for rank in ranks.kill_stuck(self.now, self.timeout):
                _say(f"rank {rank} is stuck, and has been killed.")

    # Between rounds

    def _follow(self, leader: Status) -> None:
        round_ = leader.round
        if round_ and round_.number > number_of(self.me.round) and round_.place_of(self.me.node) is not None:
            self.roster.update(job=leader.job, confirmed=leader.confirmed, pending=leader.pending)
            self._enter(round_, leader.stops)

    def _lead(self) -> tuple[int, str] | None:
        """Once all ranks have ended, decides between the end of the job and another round."""
        me, followers, last = self.me, self.roster.followers(), self.me.round
        if (company := ({each.node.id for each in followers}, len(self.roster.ended))) != self.company:
            self.company, self.changed_at = company, self.now
        entered = self.roster.entered(last) if last else []
        failed = min((status.exit for status in entered if status.exit), default=None)
        if last and sum(status.state == "done" for status in entered) == len(last.nodes):
            return self._conclude(0, "")
        if any(each.state == "running" for each in followers):
            return None
        if not self.roster.rounds() and (conflict := self._conflict()):
            return self._conclude(2, f"The nodes' options disagree: {conflict}.")

        quiet = self.now - max(self.changed_at, self.busy_at)
        news, used = "", 0
        if last is not None:
            if (self.nodes.elastic and quiet < SETTLE) or (not me.stops and last.nodes[0].id == me.node.id):
                return None  # with no reason to stop, a node is still on its way into the round
            news, used = self._cause(last, failed)
            if "edited" in me.stops:
                return self._conclude(1, me.stops["edited"])
            if used > self.restarts:
                if failed and failed.code - 128 in CAUGHT and "lost" not in me.stops:
                    return self._conclude(failed.code, "")
                return self._conclude(1, news)
        problem = self._obstacle(followers)
        self.roster.update(problem=problem and f"{news} {problem}".lstrip())
        last_call = min(SETTLE if self.roster.rounds() else LAST_CALL, self.timeout / 2)
        if not problem and (len(followers) >= self.nodes.most or quiet >= last_call or self._is_overdue()):
            if faulty := next((each for each in followers if each.fault), None):
                return self._conclude(2, f"{faulty.node.name} cannot start: {faulty.fault}")
            self._announce(followers[: self.nodes.most], news, used)
        return None

    def _conclude(self, code: int, error: str) -> tuple[int, str]:
        self.roster.update(verdict=Verdict(code, error, list(self.roster.alive)))
        return code, error

    def _conflict(self) -> str | None:
        me = self.me
        if other := next((status for status in self.roster.alive.values() if status.option != me.option), None):
            return f"{me.node.name} has {me.option}, and {other.node.name} has {other.option}"
        rank, count = Counter(status.node.rank for status in self.roster.alive.values()).most_common(1)[0]
        return None if count == 1 or self.nodes.elastic else f"{count} nodes have been given --node-rank {rank}"

    def _cause(self, last: Round, failed: Exit | None) -> tuple[str, int]:
        """Why the last round ended, and how many restarts have been used if there is another."""
        stops = self.me.stops
        change = next((stops[kind] for kind in _CHANGES if kind in stops), None)
        if change is None and (missing := [node for node in last.nodes if node.id not in self.roster.alive]):
            change = f"{name_nodes(missing)} left"
        if change is not None:
            return f"{change}.", last.restarts + (not self.nodes.elastic)
        left = [status.left for status in self.roster.entered(last) if status.left is not None]
        if failed and failed.blameless == ON_BROKEN_COLLECTIVE and left:
            return f"rank {min(left)} exited while other ranks waited for it.", last.restarts + 1
        text = Failure.of_death(failed.rank, failed.code).text if failed else next(iter(stops.values()), "")
        return text, last.restarts + 1

    def _obstacle(self, followers: Sequence[Status]) -> str:
        nodes, rounds, present = self.nodes, self.roster.rounds(), {each.node.id for each in followers}
        if not rounds and not self.me.at_address:
            return f"Nobody answers at {self._where()}: node 0 has not started or is away, or the job has finished."
        if not nodes.elastic:
            each, absent = self.me.node.processes, set(range(nodes.most)) - {s.node.rank for s in followers}
            ranks = rendezvous.name_ranks(rank for n in sorted(absent) for rank in range(n * each, (n + 1) * each))
            return f"{rendezvous.name_ranks(sorted(absent), 'node')} ({ranks}) did not arrive." if absent else ""
        for round_ in rounds:
            if not has_quorum(round_, present, self.roster.ended):
                silent = [node for node in round_.nodes if node.id not in {*present, *self.roster.ended}]
                if all(self.roster.refuses(node.address) for node in silent):
                    return f"`abreast run` has since ended on {name_nodes(silent)}, so the job may have finished."
                return f"This side must not train, since {name_nodes(silent)} may have gone on behind a cut link."
        if len(followers) < nodes.least:
            return f"The job has {_count(len(followers), 'node')}, and {nodes.option} needs {nodes.least}."
        return ""

    def _is_overdue(self) -> bool:
        return self.now - self.busy_at > self.timeout

    def _wait(self, leader: Status) -> tuple[int, str] | None:
        """Says what the job is waiting for, and gives up at the timeout."""
        me = self.me
        leads = leader.node.id == me.node.id
        nearby = self.roster.followers() if leads else [me, leader]
        if any(status.state == "running" for status in nearby) or (not leads and leader.round and not leader.problem):
            self.busy_at, self.said_waiting = self.now, False
            return None
        problem = me.problem if leads else leader.problem
        if self._is_overdue() and (problem or not leads):
            error = (
                f"The job did not gather within {self.timeout:g} s: {problem or f'{leader.node.name} has not begun.'} "
                "Check that `abreast run` runs on each node with the same --nodes and --address, or raise --timeout."
            )
            return self._conclude(1, error) if leads else (1, error)
        patience = 2 * SETTLE if me.round else rendezvous.WARN_AFTER
        if problem and not self.said_waiting and self.now - self.busy_at > patience:
            self.said_waiting = True
            _say(f"{problem} Waiting up to {self.timeout:g} s.")
        return None

    def _announce(self, followers: Sequence[Status], news: str, used: int) -> None:
        nodes, last = [each.node for each in followers], self.me.round
        confirmed, pending = latest_rounds(self.roster.heard.values())
        earlier = pending[-1] if pending else confirmed
        number, used = number_of(earlier) + 1, max(used, earlier.restarts if earlier else 0)
        new = [node for node in nodes if last and last.place_of(node) is None]
        if new and "joined" not in news:
            news += f" Since then, {name_nodes(new)} joined."
        if last and used > last.restarts:
            news += f" This is restart {used} of {self.restarts}."
        if news:
            news += f" Going on with {_count(sum(node.processes for node in nodes), 'rank')}"
            news += f" on {_count(len(nodes), 'node')}."
        # The store is the agent's, so that it outlives rank 0. A new one holds no keys of an earlier round.
        self.store = None
        port = self.nodes.port if self.nodes.most == 1 else 0
        self.store = store = rendezvous.serve_store(self._store_host(nodes), port, self.timeout)
        attempt = max(number, 1) if any(status.resumes for status in self.roster.heard.values()) else 0
        after_loss = "lost" in self.me.stops or bool(earlier and earlier.after_loss)
        round_ = Round(uuid.uuid4().hex, number, nodes, store.port, used, attempt, after_loss, news)
        job = self.me.job or next(filter(None, (status.job for status in self.roster.heard.values())))
        self.roster.update(job=job, confirmed=confirmed, pending=[*pending, round_])
        self._enter(round_, {})

    def _store_host(self, nodes: Sequence[Node]) -> str:
        return "127.0.0.1" if self.nodes.elastic and len(nodes) == 1 else nodes[0].host

    def _enter(self, round_: Round, stops: dict[Stop, str]) -> None:
        place, sizes = round_.place_of(self.me.node), [node.processes for node in round_.nodes]
        assert place is not None
        self.roster.update(place=place, state="waiting", ending=False, stops=stops, exit=None, left=None, problem="")
        self.roster.update(resumes=self.me.resumes or round_.attempt > 0)
        self.ranks = LocalRanks(self.folder / round_.id, self.sources, self.reaper)
        if round_.number and (paths := edited(self.sources.hashes)):
            self._stop(
                "edited",
                f"The job must restart, but {', '.join(paths)} has been edited since it began, so it would go on with "
                "other code. Undo the edit if you do not want that, and start the job again with resume=True.",
            )
        if self.me.stops:
            return
        if round_.news:
            _say(round_.news)
        for path in self.sources.new_doubts():
            _say(f"{path} was written after the job began. If it was edited, the job goes on with other code.")
        self.ranks.start(self.command, sum(sizes[:place]), sizes[place], self._variables(round_, place, sizes))
        self.roster.update(state="running")

    def _variables(self, round_: Round, place: int, sizes: Sequence[int]) -> dict[str, object]:
        """Those of torchrun, so that a script written for it runs too, and two of ours."""
        return {
            **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), sum(sizes)),
            "LOCAL_WORLD_SIZE": sizes[place],
            "GROUP_RANK": place,
            "GROUP_WORLD_SIZE": len(sizes),
            "ROLE_NAME": "rank",
            "MASTER_ADDR": self._store_host(round_.nodes),
            "MASTER_PORT": round_.store_port,
            "TORCHELASTIC_RUN_ID": self.me.node.id if self.nodes.most == 1 else "abreast",
            "TORCHELASTIC_RESTART_COUNT": round_.restarts,
            "TORCHELASTIC_MAX_RESTARTS": self.restarts,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
            ATTEMPT: round_.attempt,
            LOCK_PATIENCE: self.timeout if round_.after_loss else 0,
        }
