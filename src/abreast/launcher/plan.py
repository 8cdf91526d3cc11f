"""Checking `devices` against the hardware and the environment, and the plan that results. All of it is pure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch

from abreast.errors import SetupError, check_count, unknown_name
from abreast.launcher.environment import SWITCH, USE_CPU, Cluster, detect, read_pods
from abreast.strategies.needs import Needs

Devices = int | str | torch.device | Sequence[int | str | torch.device]
Workers = Literal["processes", "threads", "xla"]
ACCELERATORS = ("cuda", "mps", "xpu")
"""The kinds of device that torch itself detects."""
KINDS = ("cpu", *ACCELERATORS, "xla")
MAX_DEVICES = 1024
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Hardware:
    kind: str = "cpu"
    """This host's accelerator, or "cpu" without one."""
    count: int = 0
    xla_cores: int = 0
    pod: Cluster | None = None
    """This host's place among those of a TPU pod."""
    hidden: bool = False
    """Whether the environment says to look for no accelerator."""


@dataclass(frozen=True)
class Plan:
    """Which ranks there are, and whether this process starts them or is one of them."""

    needs: Needs
    device_kind: str
    devices: tuple[torch.device, ...]
    """One for each rank that this process starts. If it starts none, those from which its local rank picks."""
    workers: Workers | None
    """What this process starts, if anything."""
    cluster: Cluster | None
    reason: str
    listed: bool = False
    """Whether the user named the devices."""

    @property
    def starts(self) -> bool:
        return self.workers is not None

    @property
    def size(self) -> int:
        return (self.cluster.size if self.cluster else 1) * (len(self.devices) if self.starts else 1)

    @property
    def strategy(self) -> str:
        return self.needs.name

    @property
    def is_main(self) -> bool:
        """Whether rank 0 is this process or one of its workers."""
        return self.cluster is None or self.cluster.rank == 0

    def answers_caller(self, local_rank: int, local_size: int) -> bool:
        """Whether this rank is the first that its calling process started. With threads a node may have several."""
        per_caller = len(self.devices) if self.workers == "threads" and self.device_kind != "xla" else local_size
        return local_rank % per_caller == 0

    def describe(self) -> str:
        singular, plural = {"threads": ("thread", "threads"), "xla": ("core", "cores")}.get(
            self.workers or "", ("process", "processes")
        )
        where = self.device_kind
        if self.cluster is None and self.devices[0].index is not None:
            where = ", ".join(map(str, self.devices))
        ranks = f"{self.size} {plural if self.size > 1 else singular}"
        return f"{ranks} on {where}, strategy {self.strategy}: {self.reason}"


class DeviceChoice(NamedTuple):
    """The parsed `devices` argument. None means that the user left it open."""

    kind: str | None = None
    number: int | None = None
    listed: tuple[torch.device, ...] = ()


@dataclass(frozen=True)
class Request:
    """The checked arguments and the detected launcher, from which a back end makes a Plan."""

    needs: Needs
    choice: DeviceChoice
    shown: str
    """The `devices` argument, for messages."""
    kind: str
    present: int
    """How many devices of that kind this host has."""
    devices: tuple[torch.device, ...]
    """Those that this process would start ranks on."""
    cluster: Cluster | None
    reason: str

    def start(self, workers: Workers, note: str = "") -> Plan:
        """The plan that starts a rank on each device. With one device, this process is that rank."""
        several = len(self.devices) > 1
        return Plan(self.needs, self.kind, self.devices, workers if several else None, self.cluster, self.reason + note)

    def join(self) -> Plan:
        """The plan that joins the launcher's ranks. They exist already, so `devices` must agree with them."""
        cluster, kind, present, listed = self.cluster, self.kind, self.present, self.choice.listed
        assert cluster is not None
        asked, here = self.choice.number, cluster.local_size
        fits = asked in (None, cluster.size, here) or (here is None and asked is not None and 1 < asked < cluster.size)
        if not fits or (listed and kind != "cpu" and here not in (None, asked)):
            on_node = f", {here} of them on this node" if here not in (None, cluster.size) else ""
            switch = "" if cluster.launcher in ("threads", "launch") else f", or set {SWITCH}=0 to ignore the launcher"
            raise SetupError(
                f"{self.shown} contradicts {cluster.launcher}, which has {cluster.size} ranks ({cluster.source})"
                f"{on_node}. Use devices='auto' or the same count{switch}."
            )
        # Slurm can give each task one GPU of its own, which is then that task's device 0.
        bound = present == 1 and cluster.launcher == "srun"
        if kind != "cpu" and not listed and not bound and (here or 0) > present:
            raise SetupError(
                f"{cluster.launcher} has {here} ranks on this node, but it has {present} {kind} devices. "
                f"Start fewer, list a device for each, or use devices='cpu'."
            )
        unlisted = (CPU,) if kind == "cpu" else tuple(torch.device(kind, index) for index in range(present))
        return Plan(self.needs, kind, listed or unlisted, None, cluster, self.reason, bool(listed))


def read_request(
    devices: Devices,
    needs: Needs,
    nodes: int | None,
    environ: Mapping[str, str],
    hardware: Hardware,
    inside: Cluster | None,
) -> Request:
    """Makes the checks that hold for every back end, and resolves the strategy "auto"."""
    if nodes is not None:
        check_count("nodes", nodes)
    choice = parse_devices(devices, hardware)
    kind = _kind(choice, needs, hardware, devices)
    if needs.name == "auto":
        needs = Needs("xla", "xla", "xla", device_kind="xla") if kind == "xla" else replace(needs, name="ddp")
    present = hardware.xla_cores if kind == "xla" else hardware.count
    reason = shown = f"devices={devices!r}"
    if not inside and kind != "xla" and (pods := read_pods(environ)):
        if choice.number is None and pods.processes:
            choice = choice._replace(number=pods.processes)
            reason = shown = f"PET_NPROC_PER_NODE={pods.processes}"
        elif kind != "cpu" and not choice.listed and choice.number == (pods.count or 0) * present:
            choice = choice._replace(number=present)  # the job's total
    count = choice.number or (1 if kind == "cpu" else present)
    cluster = inside or detect(environ, nodes, count) or hardware.pod
    if cluster and nodes is not None and not inside:
        _check_nodes(cluster, nodes)
    if kind != "cpu":
        joins = cluster is not None and not cluster.per_node and needs.replicas in ("processes", "xla")
        _check_present(choice, kind, present, shown, joins)
    own = choice.listed or tuple(CPU if kind == "cpu" else torch.device(kind, index) for index in range(count))
    if choice.kind is None and kind == "cpu":
        reason += f", and {USE_CPU} is set" if hardware.hidden else ", and no accelerator was found"
    if cluster:
        reason = f"joined {cluster.launcher} ({cluster.source})"
    elif environ.get("SLURM_NTASKS", "1") != "1":
        reason += "; not started by srun, so Slurm's tasks are not used"
    return Request(needs, choice, shown, kind, present, own, cluster, reason)


def _check_nodes(cluster: Cluster, nodes: int) -> None:
    if cluster.per_node:
        agrees = nodes == cluster.size
    else:
        alone = cluster.local_size == cluster.size
        agrees = cluster.local_size is None or (nodes <= cluster.size and (nodes == 1) == alone)
    if not agrees or (cluster.node_rank or 0) >= nodes:
        raise SetupError(f"nodes={nodes} contradicts {cluster.launcher} ({cluster.source}). Leave nodes out.")


def _check_present(choice: DeviceChoice, kind: str, present: int, shown: str, joins: bool) -> None:
    if not choice.listed and not joins and (choice.number or 1) > present:
        raise SetupError(
            f"{shown} asks for more {kind} devices than the {present} on this host. "
            f"Ask for fewer, or for CPU processes with devices=['cpu'] * {choice.number}."
        )
    highest = max((device.index or 0 for device in choice.listed), default=0)
    if highest >= present:
        raise SetupError(f"{shown} names {kind}:{highest}, but this host has {present} {kind} devices (from {kind}:0).")


def _kind(choice: DeviceChoice, needs: Needs, hardware: Hardware, devices: Devices) -> str:
    if choice.kind and needs.device_kind and choice.kind != needs.device_kind:
        raise SetupError(
            f"Strategy {needs.name!r} runs on {needs.device_kind}, not on devices={devices!r}. Change one of them."
        )
    kind = choice.kind or needs.device_kind or hardware.kind
    if kind == "xla" and needs.name != "auto" and needs.device_kind != "xla":
        raise SetupError(f"Strategy {needs.name!r} does not run on XLA devices. Use 'xla' or 'xla-spmd'.")
    if kind == "mps" and needs.process_group:
        raise SetupError(
            f"Strategy {needs.name!r} needs torch.distributed, which has no back end for MPS. Use the default "
            "strategy, or devices='cpu'."
        )
    if kind in ACCELERATORS and hardware.hidden:
        raise SetupError(f"devices={devices!r} asks for {kind}, but {USE_CPU} is set. Unset it, or use devices='cpu'.")
    if kind in ACCELERATORS and kind != hardware.kind:
        found = f"{hardware.count} {hardware.kind} devices" if hardware.count else "no accelerator"
        raise SetupError(
            f"devices={devices!r} asks for {kind}, but torch {torch.__version__} finds {found} on this host. "
            "Use devices='auto' or 'cpu'; `abreast doctor` shows what there is."
        )
    return kind


def parse_devices(devices: Devices, hardware: Hardware) -> DeviceChoice:
    if isinstance(devices, str) and (devices == "auto" or devices in KINDS):
        return DeviceChoice(None if devices == "auto" else devices)
    if isinstance(devices, torch.device) and devices.index is None:
        return parse_devices(devices.type, hardware)
    if isinstance(devices, (str, torch.device)):
        devices = [devices]
    if not isinstance(devices, Sequence):
        if isinstance(devices, bool) or not hasattr(devices, "__index__") or not 1 <= devices <= MAX_DEVICES:
            raise SetupError(
                f"devices must be a count from 1 to {MAX_DEVICES}, a kind such as 'cpu' or 'cuda', a list such as "
                f"['cuda:0', 'cuda:2'], or 'auto', not {devices!r}."
            )
        return DeviceChoice(None, int(devices))
    if not 1 <= len(devices) <= MAX_DEVICES:
        raise SetupError(f"A list of devices must name 1 to {MAX_DEVICES} of them, not {len(devices)}.")
    listed = tuple(_one_device(device, hardware) for device in devices)
    if len({device.type for device in listed}) > 1:
        raise SetupError(f"devices={list(devices)!r} mixes kinds. List devices of one kind.")
    return DeviceChoice(listed[0].type, len(listed), listed)


def _one_device(name: object, hardware: Hardware) -> torch.device:
    if type(name) is int and hardware.count:
        name = f"{hardware.kind}:{name}"
    kind, colon, index = str(name).partition(":")
    if kind not in KINDS or (colon and not (index.isdecimal() and len(index) < 4 and int(index) < 128)):
        raise unknown_name("device", name, ("auto", *KINDS, "cuda:0"))
    return CPU if kind == "cpu" else torch.device(kind, int(index or 0))
