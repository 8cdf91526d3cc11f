"""What the agents of `abreast run` tell each other, and the rules for who leads and who may go on. All of it is pure.

A *round* is one start of the script on a list of nodes. The *leader* announces it, and is its first node.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

Address = tuple[str, int]
Stop = Literal["joined", "left", "lost", "interrupted", "failed", "edited"]
"""Why a round ends early. The first three are about a node, the next two about a rank, and the last about a file."""
ON_BROKEN_COLLECTIVE = 3
"""A value of `Exit.blameless`."""


class Node(NamedTuple):
    id: str
    """Unique to the agent's process: a node that is started again is a new one."""
    rank: int | None
    """Its --node-rank."""
    host: str
    port: int
    processes: int

    @property
    def address(self) -> Address:
        return self.host, self.port

    @property
    def name(self) -> str:
        return f"the node at {self.host}" if self.rank is None else f"node {self.rank}"


class Round(NamedTuple):
    id: str
    number: int
    nodes: Sequence[Node]
    store_port: int = 0
    restarts: int = 0
    """How many of --restarts have been used."""
    attempt: int = 0
    """What `attempt()` returns on every rank."""
    after_loss: bool = False
    """Whether a node has been lost, which may still hold the run_dir's lock."""
    news: str = ""

    def place_of(self, node: Node) -> int | None:
        return next((place for place, member in enumerate(self.nodes) if member.id == node.id), None)


class Exit(NamedTuple):
    """How a rank failed. The likeliest cause of a job's failure sorts first."""

    blameless: int
    rank: int
    code: int


class Verdict(NamedTuple):
    """How the job has ended."""

    code: int
    error: str
    nodes: Sequence[str]
    """The ids of those to whom it applies. A later node may belong to the next job at this address."""


@dataclass(frozen=True)
class Status:
    node: Node
    option: str
    """Its --nodes, on which all must agree."""
    at_address: bool
    job: str | None = None
    """A hash of the script and arguments with which the node at --address began the job."""
    leader: Node | None = None
    confirmed: Round | None = None
    """The last round that all its nodes are known to have entered."""
    pending: Sequence[Round] = ()
    """Those announced since."""
    place: int = 0
    """In the current round, as are the next six fields."""
    state: Literal["waiting", "running", "done"] = "waiting"
    ending: bool = False
    """Whether a rank has reached the script's end."""
    stops: dict[Stop, str] = field(default_factory=dict)
    exit: Exit | None = None
    left: int | None = None
    """A rank that came to its end by itself."""
    signal: int = 0
    """One that interrupts the whole job."""
    resumes: bool = False
    """Whether the job has come far enough that the checkpoints in its run_dir are its own."""
    sources: dict[str, str] = field(default_factory=dict)
    problem: str = ""
    """Why the leader cannot start a round."""
    fault: str = ""
    """Why this node cannot start any rank."""
    verdict: Verdict | None = None

    @property
    def round(self) -> Round | None:
        return self.pending[-1] if self.pending else self.confirmed

    def is_in(self, round_: Round) -> bool:
        return self.round is not None and self.round.id == round_.id

    def follows(self, node: Node) -> bool:
        return self.leader is not None and self.leader.id == node.id

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Status:
        def round_of(values: Any) -> Round:
            plain = Round(*values)
            return plain._replace(nodes=[Node(*node) for node in plain.nodes])

        plain = cls(**fields)
        return replace(
            plain,
            node=Node(*plain.node),
            leader=plain.leader and Node(*plain.leader),
            confirmed=plain.confirmed and round_of(plain.confirmed),
            pending=[round_of(values) for values in plain.pending],
            exit=plain.exit and Exit(*plain.exit),
            verdict=plain.verdict and Verdict(*plain.verdict),
        )


def number_of(round_: Round | None) -> int:
    return -1 if round_ is None else round_.number


def seniority(status: Status) -> tuple[Any, ...]:
    """Sorts the nodes of the latest round first, in its order, since rank 0's run_dir is the one that is resumed."""
    node, latest = status.node, (-number_of(status.confirmed), -number_of(status.round))
    return *latest, status.place, not status.at_address, node.rank is None, node.rank, node.host, node.id


def latest_rounds(statuses: Collection[Status]) -> tuple[Round | None, list[Round]]:
    """The last confirmed round and those announced since. Any of them may be the one that other nodes go on from."""
    confirmed = max((status.confirmed for status in statuses), key=number_of)
    pending = {each.id: each for status in statuses for each in status.pending if each.number > number_of(confirmed)}
    return confirmed, sorted(pending.values(), key=number_of)


def has_quorum(round_: Round, present: Collection[str], ended: Collection[str]) -> bool:
    """Whether the present nodes may go on from a round. This is never true on both sides of a cut.

    A silent node may be at work behind a cut link, so the present ones must outnumber the silent ones. The round's
    first node breaks a tie. Nodes that are known to have ended do not count.
    """
    votes = [node.id in present for node in round_.nodes if node.id not in ended]
    return not votes or 2 * sum(votes) + votes[0] > len(votes)


def name_nodes(nodes: Iterable[Node]) -> str:
    names = [node.name for node in nodes]
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
