"""Reading a launcher's environment variables. Nothing here touches the network or changes the process."""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

from abreast.errors import SetupError
from abreast.launcher.slurm import is_interactive

SWITCH = "ABREAST_DETECT"
USE_CPU = "ABREAST_USE_CPU"
ATTEMPT = "ABREAST_ATTEMPT"
"""Set by `abreast run`, to the same number on all nodes. It includes restarts for a change of nodes, and Slurm's."""
BY_HAND = "RANK and WORLD_SIZE"
"""Stands for the launcher when there are only these variables."""
_HINT = f"If this process is not part of such a job, set {SWITCH}=0."
_INNER_RANKS = ("HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_STEP_ID")
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers the batch script and salloc's shell from here


@dataclass(frozen=True)
class Cluster:
    """One process's place among those that a launcher started. What is None is found out when they meet."""

    launcher: str
    source: str
    """The variables that gave the size, for messages."""
    rank: int
    size: int
    local_rank: int | None = None
    local_size: int | None = None
    node_rank: int | None = None
    address: str | None = None
    """Where rank 0 listens. Without it, all the processes must be on this host."""
    port: int = 0
    job: str = ""
    """What tells this job from another on the same host, if the launcher says."""
    per_node: bool = False
    """Whether each process stands for a node, and may start that node's workers."""
    store_exists: bool = False
    """Whether the launcher, and not rank 0, listens at the address."""


@dataclass(frozen=True)
class Pods:
    """What Kubeflow tells a pod, which stands for a node. What is None was left open."""

    source: str
    count: int | None
    """None if only the range is known."""
    least: int
    most: int
    rank: int | None
    address: str
    port: int
    processes: int | None
    """On each pod."""
    restarts: int


class _Variables:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self.environ = environ

    def text(self, name: str) -> str:
        return self.environ.get(name, "").strip()

    def first(self, *names: str) -> str:
        """The first of the names that is set, or else the last."""
        return next((name for name in names if self.text(name)), names[-1])

    def show(self, *names: str) -> str:
        return ", ".join(f"{name}={self.text(name)}" for name in names if self.text(name))

    def number(self, name: str) -> int | None:
        if not (text := self.text(name)):
            return None
        if not re.fullmatch(r"[0-9]{1,10}", text):
            raise SetupError(f"{name}={text!r} must be a whole number of at least 0. {_HINT}")
        return int(text)

    def port(self, name: str) -> int:
        if (port := self.number(name)) is not None and not 0 < port < 65536:
            raise SetupError(f"{name}={port} must be between 1 and 65535.")
        return port or 0

    def require(self, because: str, *names: str) -> None:
        if missing := [name for name in names if not self.text(name)]:
            raise SetupError(f"The environment has {because} but not {' and '.join(missing)}. Set that too. {_HINT}")

    def at_most(self, small: str, large: str, *, strictly: bool) -> None:
        low, high = self.number(small), self.number(large)
        if low is not None and high is not None and low + strictly > high:
            relation = "be less than" if strictly else "not exceed"
            raise SetupError(f"{self.show(small)} must {relation} {self.show(large)}. {_HINT}")

    def cluster(self, launcher: str, rank: str, size: str, local_rank: str, local_size: str, node: str) -> Cluster:
        self.require(self.show(rank, size, local_rank), rank, size)
        for index, count in ((rank, size), (local_rank, local_size), (local_rank, size), (node, size)):
            self.at_most(index, count, strictly=True)
        self.at_most(local_size, size, strictly=False)
        return Cluster(
            launcher,
            self.show(size),
            self.number(rank) or 0,
            self.number(size) or 0,
            self.number(local_rank),
            self.number(local_size),
            self.number(node),
            address=self.text("MASTER_ADDR") or None,
            port=self.port("MASTER_PORT"),
        )


def detection_is_on(environ: Mapping[str, str]) -> bool:
    return switch_is_on(environ, SWITCH, default=True)


def switch_is_on(environ: Mapping[str, str], name: str, default: bool) -> bool:
    value = environ.get(name, "").strip().lower()
    if value not in ("", "1", "on", "true", "yes", "0", "off", "false", "no"):
        raise SetupError(f"{name}={value!r} must be 0 or 1.")
    return value in ("1", "on", "true", "yes") if value else default


def detect(environ: Mapping[str, str], nodes: int | None = None, per_node: int = 1) -> Cluster | None:
    """The launcher nearest to this process: torchrun inside srun is torchrun.

    `nodes` and `per_node` (the workers on each) serve a plain NODE_RANK, which says neither.
    """
    if not detection_is_on(environ):
        return None
    variables = _Variables(environ)
    if (pods := read_pods(environ)) is not None:
        return _kubeflow(pods)
    if variables.text("RANK") not in ("", "-1"):
        return _torchrun(variables)
    if variables.text("HOROVOD_RANK"):
        names = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK")
        return variables.cluster("horovodrun", *(f"HOROVOD_{name}" for name in names))
    if variables.text("OMPI_COMM_WORLD_RANK") or variables.text("OMPI_COMM_WORLD_SIZE"):
        names = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "")
        return _mpi(variables, *(name and f"OMPI_COMM_WORLD_{name}" for name in names))
    slurm = _slurm(variables) if variables.text("SLURM_PROCID") or variables.text("SLURM_STEP_ID") else None
    # srun sets PMI's variables as well; MPICH's mpirun inside an allocation starts its proxies with srun.
    if variables.text("PMI_RANK") and (slurm is None or variables.text("MPI_LOCALRANKID")):
        return _mpi(variables, "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", "")
    if slurm is not None and slurm.size > 1:
        return slurm
    if variables.text("NODE_RANK") or (nodes or 1) > 1 or _expects_nodes(variables):
        return _plain_nodes(variables, nodes, per_node)
    if variables.text("WORLD_SIZE") not in ("", "1") or variables.text("LOCAL_RANK") not in ("", "-1", "0"):
        variables.require(variables.show("WORLD_SIZE", "LOCAL_RANK"), "RANK")
    return None


def restarts_by_launcher(environ: Mapping[str, str]) -> int:
    variables = _Variables(environ)
    names = [ATTEMPT] if variables.text(ATTEMPT) else ["TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"]
    return sum(variables.number(name) or 0 for name in names) if detection_is_on(environ) else 0


def _torchrun(variables: _Variables) -> Cluster:
    launcher = "torchrun" if variables.text("TORCHELASTIC_RUN_ID") else BY_HAND
    node = variables.first("GROUP_RANK", "NODE_RANK")
    cluster = variables.cluster(launcher, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", node)
    if cluster.size > 1:
        variables.require(variables.show("RANK", "WORLD_SIZE"), "MASTER_ADDR", "MASTER_PORT")
    return replace(cluster, store_exists=variables.text("TORCHELASTIC_USE_AGENT_STORE") == "True")


def _is_pod(variables: _Variables) -> bool:
    """Whether Kubeflow started this process itself, and not through a launcher. Its RANK is then the pod's."""
    rank = variables.text("RANK") not in ("", "-1")
    launched = (rank and variables.text("LOCAL_RANK") not in ("", "-1")) or any(map(variables.text, _INNER_RANKS))
    # Before 1.7 the operator set PET_ variables only for an elasticPolicy, but its master's name gives it away.
    master = variables.text("MASTER_ADDR").partition(".")[0]
    by_operator = variables.text("PET_NNODES") or (rank and master.endswith("-master-0"))
    return bool(by_operator) and not launched


def read_pods(environ: Mapping[str, str]) -> Pods | None:
    """From a PyTorchJob's or a TrainJob's variables. Those with PET_ are meant as defaults for torchrun's options."""
    variables = _Variables(environ)
    if not detection_is_on(environ) or not _is_pod(variables):
        return None
    each = variables.text("PET_NPROC_PER_NODE")
    processes = None if each in ("auto", "cpu", "gpu", "xpu") else variables.number("PET_NPROC_PER_NODE")
    if processes == 0:
        raise SetupError("PET_NPROC_PER_NODE=0 must be at least 1. Set the job's nprocPerNode to a count or 'auto'.")
    size = "PET_NNODES" if variables.text("PET_NNODES") else "WORLD_SIZE"
    if not (counts := node_counts(variables.text(size))):
        raise SetupError(f"{size}={variables.text(size)!r} must be a count of pods, or a range such as 2:4. {_HINT}")
    (least, most), source = counts, variables.show(size)
    count = least if least == most else None
    ranked_by = variables.first("PET_NODE_RANK", "NODE_RANK", "RANK")
    rank, endpoint = variables.number(ranked_by), variables.text("PET_RDZV_ENDPOINT")
    names = variables.first("MASTER_ADDR", "PET_MASTER_ADDR"), variables.first("MASTER_PORT", "PET_MASTER_PORT")
    address, port = variables.text(names[0]), variables.port(names[1])
    if endpoint and rank is None:  # an elasticPolicy without a Master
        address, port, rank = _rendezvous_pod(variables)
    elif endpoint and (total := variables.number("WORLD_SIZE")):  # with one, which PET_NNODES may leave out
        count = total // (processes if processes and variables.text("PET_NODE_RANK") else 1)
        least, most = (count, count) if least == most else (least, max(most, count))
    elif most > 1:
        if rank is None:
            raise SetupError(
                f"The environment has {source} but not PET_NODE_RANK. Give the PyTorchJob a Master replica or an "
                f"elasticPolicy. {_HINT}"
            )
        variables.require(source, *names)
    if rank is not None and rank >= most:
        raise SetupError(f"This pod has rank {rank}, which must be less than the number of pods ({source}). {_HINT}")
    return Pods(source, count, least, most, rank, address, port, processes, variables.number("PET_MAX_RESTARTS") or 0)


def _rendezvous_pod(variables: _Variables) -> tuple[str, int, int | None]:
    """The address and port of JOB-worker-0, and this pod's rank if its name is JOB-worker-RANK."""
    if variables.text("PET_RDZV_BACKEND") not in ("", "c10d", "static"):
        raise SetupError(
            f"{variables.show('PET_RDZV_BACKEND')} needs torchrun. Start the script with it, or use rdzvBackend: c10d."
        )
    endpoint = variables.text("PET_RDZV_ENDPOINT")
    if not (found := re.fullmatch(r"\[?(.+?)\]?:([0-9]{1,5})", endpoint)) or not 0 < int(found[2]) < 65536:
        raise SetupError(f"PET_RDZV_ENDPOINT={endpoint!r} must be HOST:PORT. {_HINT}")
    job, _, index = variables.text("HOSTNAME").rpartition("-")
    numbered = index.isdecimal() and found[1].partition(".")[0] == f"{job}-0"
    return found[1], int(found[2]), int(index) if numbered else None


def _kubeflow(pods: Pods) -> Cluster | None:
    if pods.most == 1:
        return None
    if pods.count is None or pods.rank is None:
        raise SetupError(
            f"Under Kubeflow's elasticPolicy ({pods.source}) the pods get their ranks when they meet. Start the script "
            f"with `abreast run` or torchrun. {_HINT}"
        )
    return Cluster(
        "Kubeflow", pods.source, pods.rank, pods.count, 0, 1, pods.rank, pods.address, pods.port, per_node=True
    )


def node_counts(text: str) -> tuple[int, int] | None:
    """The least and the most nodes, from 3 or 2:4."""
    found = re.fullmatch("([0-9]{1,6})(?::([0-9]{1,6}))?", text)
    least, most = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
    return (least, most) if 1 <= least <= most else None


def _mpi(variables: _Variables, *names: str) -> Cluster:
    cluster = variables.cluster("mpirun", *names)
    job = variables.show("PMIX_NAMESPACE", "PMI_JOBID")
    return _with_address(variables, replace(cluster, job=job), variables.show(names[1], names[3]))


def _slurm(variables: _Variables) -> Cluster | None:
    """None in a batch script or an interactive shell: they have the job's variables but are one process."""
    in_step = any(name.startswith(("SLURM_STEP_", "SLURM_STEPID")) for name in variables.environ)
    step = variables.first("SLURM_STEPID", "SLURM_STEP_ID")
    special = variables.text(step).startswith("-") or (variables.number(step) or 0) >= _FIRST_SPECIAL_STEP
    if not in_step or special or is_interactive(variables.environ):
        return None
    size = variables.first("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    count = variables.first("SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES")
    cluster = variables.cluster("srun", "SLURM_PROCID", size, "SLURM_LOCALID", "", "SLURM_NODEID")
    nodes = variables.number(count)
    variables.at_most("SLURM_NODEID", count, strictly=True)
    if nodes is not None and nodes > 1:
        variables.require(variables.show(count), "SLURM_NODEID")
    local_size = cluster.size if nodes == 1 else _tasks_on_node(variables, cluster.node_rank or 0)
    per_node = nodes == cluster.size
    cluster = replace(
        cluster, local_size=1 if per_node else local_size, per_node=per_node, job=variables.show("SLURM_JOB_ID", step)
    )
    return _with_address(variables, cluster, variables.show(size, count))


def _tasks_on_node(variables: _Variables, node: int) -> int | None:
    """From a list such as 2(x3),1."""
    name = variables.first("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE")
    for tasks, repeats in re.findall(r"([0-9]{1,9})(?:\(x([0-9]{1,9})\))?", variables.text(name)):
        node -= int(repeats or 1)
        if node < 0:
            return int(tasks)
    return None


def first_host(nodelist: str) -> str:
    """gpu07 from gpu[07-09,12],cpu3."""
    return re.sub(r"\[([^-,\]]*)[^\]]*\]", r"\1", nodelist).split(",")[0]


def _with_address(variables: _Variables, cluster: Cluster, because: str) -> Cluster:
    """Fills in the address and port that Slurm and MPI leave unsaid."""
    if cluster.local_size == cluster.size and not (cluster.address and cluster.port):
        return replace(cluster, address=None)
    names = ("SLURM_STEP_NODELIST",) if cluster.launcher == "srun" else ()
    address = cluster.address or first_host(
        variables.text(variables.first(*names, "SLURM_JOB_NODELIST", "SLURM_NODELIST"))
    )
    if not address and cluster.local_size is None:
        return cluster
    if not address:
        raise SetupError(
            f"The environment has {because}, which is several hosts, but not MASTER_ADDR and MASTER_PORT. Set them to "
            "rank 0's host and a free port, for all ranks: Open MPI's mpirun passes them on with -x, and horovodrun "
            f"does by itself. `horovodrun --gloo` needs neither. {_HINT}"
        )
    if not cluster.port and not cluster.job:
        variables.require(f"{because}, which is several hosts,", "MASTER_PORT")
    # Below 32768, where the kernel starts handing out ports of its own.
    return replace(cluster, address=address, port=cluster.port or 15000 + zlib.crc32(cluster.job.encode()) % 15000)


def _expects_nodes(variables: _Variables) -> bool:
    """Without an address, a count of nodes is only some batch script's variable."""
    return variables.text("NNODES") not in ("", "1") and bool(variables.text("MASTER_ADDR"))


def _plain_nodes(variables: _Variables, nodes: int | None, per_node: int) -> Cluster | None:
    name = variables.first("NNODES", "NUM_NODES")
    count, total, source = variables.number(name), variables.number("WORLD_SIZE"), variables.show(name)
    if nodes is not None:
        if count not in (None, nodes):
            raise SetupError(f"nodes={nodes} contradicts {source}. Drop one of them.")
        count, source = nodes, f"nodes={nodes}"
    elif count is None and total is not None and total % per_node == 0:
        count, source = total // per_node, f"WORLD_SIZE={total} at {per_node} a node"
    if count is None:
        raise SetupError(
            f"The environment has {variables.show('NODE_RANK', 'WORLD_SIZE')}, which does not give the number of nodes "
            f"(with {per_node} on each). Set NNODES, or pass nodes= to the Trainer. {_HINT}"
        )
    variables.require(source, "NODE_RANK")
    node = variables.number("NODE_RANK") or 0
    if node >= count:
        raise SetupError(f"NODE_RANK={node} must be less than the number of nodes ({source}). {_HINT}")
    if count == 1:
        return None
    variables.require(f"NODE_RANK={node}", "MASTER_ADDR", "MASTER_PORT")
    filled = _Variables({**variables.environ, "NNODES": str(count)})
    cluster = filled.cluster("NODE_RANK", "NODE_RANK", "NNODES", "", "", "NODE_RANK")
    return replace(cluster, source=source, local_rank=0, local_size=1, per_node=True)
