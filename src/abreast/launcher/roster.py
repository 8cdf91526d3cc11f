"""What one agent of `abreast run` knows of the job's nodes: which are alive, which are silent, and which have ended."""

from __future__ import annotations

import math
import time
from dataclasses import replace
from typing import Any

from abreast.launcher.heartbeats import Heard, Heartbeats
from abreast.launcher.membership import Address, Node, Round, Status, latest_rounds, seniority

SILENCE = 20.0
"""Seconds without a heartbeat after which a node is lost."""


class Roster:
    """All nodes are known by their id, and this one is among them."""

    def __init__(self, me: Status, heartbeats: Heartbeats, address: Address) -> None:
        self.me, self._heartbeats, self._address = me, heartbeats, address
        self.heard = {me.node.id: me}
        """The last status of each node of this job."""
        self.alive = {me.node.id: me}
        """Those that are neither silent nor known to have ended."""
        self.ended: set[str] = set()
        self._known_at: dict[str, float] = {}

    def update(self, **changes: Any) -> None:
        self.me = replace(self.me, **changes)
        self.heard[self.me.node.id] = self.alive[self.me.node.id] = self.me

    def leader(self) -> Status:
        return min(self.alive.values(), key=seniority)

    def followers(self) -> list[Status]:
        """The nodes that take this one for the leader, in the order of their ranks in its next round."""
        me = self.me
        return sorted((s for s in self.alive.values() if s.follows(me.node) and s.option == me.option), key=seniority)

    def rounds(self) -> list[Round]:
        confirmed, pending = latest_rounds(self.heard.values())
        return [confirmed, *pending] if confirmed else pending

    def entered(self, round_: Round) -> list[Status]:
        """The round's nodes that were in it when last heard."""
        return [status for node in round_.nodes if (status := self.heard.get(node.id)) and status.is_in(round_)]

    def refuses(self, address: Address) -> bool:
        return address in self._heartbeats.refused

    def listen(self, patience: float = 0.0) -> None:
        """Takes in the heartbeats so far. A silent node stays alive for `patience` seconds, if that is longer."""
        latest, silence = self._heartbeats.heard.copy(), max(SILENCE, patience)
        self.heard |= {key: each.status for key, each in latest.items() if self._is_of_this_job(each.status)}
        self.update(node=self.me.node._replace(host=self._heartbeats.host or self._address[0]))
        self._find_ended(latest)
        self.alive = {
            key: status
            for key, status in self.heard.items()
            if key not in latest or (key not in self.ended and self._heartbeats.awake - latest[key].awake < silence)
        }

    def _is_of_this_job(self, other: Status) -> bool:
        """An address outlives its job: the one before may still be ending, or the next may have begun."""
        if other.node.id in self.heard:
            return True
        if other.verdict is not None:
            return self.me.node.id in other.verdict.nodes
        return other.job is None or self.me.job in (None, other.job)

    def _find_ended(self, latest: dict[str, Heard]) -> None:
        """An agent has ended if its host refuses a call, or if a newer agent has its port.

        A refusal that follows a long silence proves too little: the node may have finished the job without us. It
        counts only once a newer agent has turned up on that host.
        """
        members = {node.id: (node, each.nodes[0].id) for each in self.rounds() for node in each.nodes}
        others = {key: (status.node, key) for key, status in self.heard.items()}
        on_host: dict[str, list[Node]] = {}
        for node, _ in others.values():
            on_host.setdefault(node.host, []).append(node)
        now = time.monotonic()
        for key in others | members:
            self._known_at.setdefault(key, now)
        for key, (node, first) in (others | members).items():
            if key == self.me.node.id or key in self.ended:
                continue
            # Node 0's port is always the same, so what was seen there earlier is about an earlier agent.
            known_at, refused_at = self._known_at[key], self._heartbeats.refused.get(node.address, -math.inf)
            contact = max((latest[each].time for each in (key, first) if each in latest), default=-math.inf)
            newer = [other for other in on_host.get(node.host, ()) if self._known_at[other.id] > known_at]
            is_back = any(other.id not in members for other in newer)
            refuses = refused_at > known_at and (refused_at - contact < SILENCE or is_back)
            if refuses or any(other.port == node.port for other in newer):
                self.ended.add(key)

    def call(self, leader: Status) -> None:
        """Calls only a leader that answers, and otherwise every known node."""
        me, last = self.me, self._heartbeats.heard.get(leader.node.id)
        if last is not None and leader.follows(leader.node) and self._heartbeats.awake - last.awake < SILENCE / 4:
            self._heartbeats.call({leader.node.address})
            return
        nodes = [node for each in self.rounds() for node in each.nodes]
        nodes += [node for status in self.alive.values() for node in (status.node, status.leader) if node]
        addresses = {node.address for node in nodes if node.id != me.node.id and node.id not in self.ended}
        # A node 0 that has been started again knows nobody, and must be found before it starts a job of its own.
        self._heartbeats.call(addresses if me.at_address else {*addresses, self._address})

    def take_leave(self) -> None:
        """Stays until the others have this node's last status, so that they do not take it for lost."""
        me, heartbeats = self.me, self._heartbeats
        deadline = heartbeats.awake + SILENCE / 4
        while heartbeats.awake < deadline:
            heartbeats.publish(me)
            self.listen()
            told = [key for key, other in self.alive.items() if other.follows(me.node) or me.follows(other.node)]
            if all(key == me.node.id or heartbeats.has_reached(key) for key in told):
                return
            time.sleep(0.02)
