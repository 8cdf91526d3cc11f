"""Finding and opening XLA's cores. torch_xla is imported only once XLA has been chosen."""

from __future__ import annotations

import glob
import importlib.util
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from abreast import comm
from abreast.backends.threads.runtime import ThreadsBackend
from abreast.backends.threads.transport import thread_worlds
from abreast.comm import Transport, World
from abreast.errors import SetupError
from abreast.launcher.environment import Cluster, detection_is_on
from abreast.launcher.plan import CPU, Hardware, Plan, Request
from abreast.strategies.needs import Needs

GOOGLE = "0x1ae0"
TPUS = ("0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")
"""The PCI vendor and devices that torch_xla looks for."""
POD_PORT = 12355
"""The one that torch_xla's own rendezvous takes. A pod's hosts have no other way to agree, and run one job."""


class XLABackend(ThreadsBackend):
    """A process for each chip, and in it a thread for each of the chip's cores."""

    preload = False

    def hardware(self, found: Hardware, enclosing: World | None) -> Hardware:
        if enclosing is not None and enclosing.device.type == "xla":
            return Hardware("xla", xla_cores=enclosing.local_size)
        return replace(found, xla_cores=_layout()[1], pod=_pod() if detection_is_on(os.environ) else None)

    def plan(self, request: Request) -> Plan:
        needs, cluster, present, shown = request.needs, request.cluster, request.present, request.shown
        one_process = Plan(needs, "xla", request.devices[:1], None, None, request.reason)
        if needs.replicas == "one":
            if request.choice.number not in (None, present):
                raise SetupError(f"Strategy {needs.name!r} uses all {present} cores, not {shown}. Use devices='xla'.")
            if cluster and cluster.size > 1:
                raise SetupError(
                    f"Strategy {needs.name!r} is one process, but {cluster.launcher} has several. Use 'xla'."
                )
            return one_process
        if cluster is None or cluster.per_node or cluster.size == 1:
            if len(request.devices) == 1 and (cluster is None or cluster.size == 1):
                return one_process
            if len(request.devices) != present:
                raise SetupError(f"XLA runs on one core or on all {present}, not on {shown}. Use devices='xla'.")
            return Plan(needs, "xla", request.devices, "xla", cluster, request.reason)
        if cluster.local_size and present > cluster.local_size:
            devices = request.devices[: present // cluster.local_size]
            return Plan(needs, "xla", devices, "threads", cluster, request.reason)
        return request.join()

    def worker_count(self, plan: Plan) -> int:
        return _layout()[0]

    def join(self, plan: Plan, timeout: float) -> World:
        if plan.needs.replicas == "one":
            return _spmd_world()
        if plan.cluster is None or plan.cluster.size == 1:
            return _one_core_world(plan.devices[0].index)
        world = self.worlds(plan, timeout)[0]
        comm.set_current(world)
        return world

    def connect(self, needs: Needs, device: torch.device, timeout: float) -> World:
        """The processes connect as CPU ranks. Tensors on the cores go through XLA itself."""
        return super().connect(Needs(), CPU, timeout)

    def worlds(self, plan: Plan, timeout: float) -> list[World]:
        return _core_worlds(self.across(plan, timeout), timeout)

    def pin(self, device: torch.device) -> None:
        import torch_xla

        torch_xla.device(device.index)


BACKEND = XLABackend()


def available() -> bool:
    """Whether "auto" should mean XLA. XLA's CPU device has to be asked for."""
    if importlib.util.find_spec("torch_xla") is None:
        return False
    if kind := os.environ.get("PJRT_DEVICE"):
        return kind != "CPU"
    cards = (Path(folder) for folder in glob.glob("/sys/bus/pci/devices/*"))
    return any(
        (card / "vendor").read_text().strip() == GOOGLE and (card / "device").read_text().strip() in TPUS
        for card in cards
    )


def _runtime() -> Any:
    try:
        from torch_xla import runtime
    except ImportError as error:
        raise SetupError(
            f"XLA devices need PyTorch/XLA, which cannot be imported: {error}. Install the release of torch_xla "
            f"that matches torch {torch.__version__}; on a TPU that is 'torch_xla[tpu]'."
        ) from error
    return runtime


def _layout() -> tuple[int, int]:
    """How many processes this host needs, and how many cores they have in all. The device stays closed."""
    kind = _runtime().device_type()
    from torch_xla._internal import tpu
    from torch_xla.experimental import plugins

    if kind == "CPU":
        cores = os.environ.get("CPU_NUM_DEVICES", "1")
        if not cores.isdecimal() or not 1 <= int(cores) <= 128:
            raise SetupError(f"CPU_NUM_DEVICES must be a whole number from 1 to 128, not {cores!r}.")
        return 1, int(cores)
    try:
        processes = plugins.default().physical_chip_count()
    except KeyError:
        raise SetupError(f"torch_xla has no plugin for PJRT_DEVICE={kind!r}. Set it to 'TPU' or 'CPU'.") from None
    if not processes:
        raise SetupError(f"PJRT_DEVICE is {kind!r}, but this host has no such device. 'CPU' runs XLA without one.")
    return processes, processes * (tpu.num_logical_cores_per_chip() if kind == "TPU" else 1)


def _pod() -> Cluster | None:
    """This host's place in its TPU pod, if it is part of one."""
    if _runtime().device_type() != "TPU":
        return None
    from torch_xla._internal import tpu

    hosts = tpu.get_worker_ips()
    if len(hosts) < 2:
        return None
    node, count = tpu.worker_id(), len(hosts)
    return Cluster("a TPU pod", f"{count} hosts", node, count, 0, 1, node, hosts[0], POD_PORT, per_node=True)


def _one_core_world(index: int | None) -> World:
    runtime = _runtime()
    import torch_xla
    from torch_xla._internal import pjrt

    if runtime.is_spmd():
        raise SetupError("This process has used 'xla-spmd', which XLA cannot undo. Run strategy 'xla' in a new one.")
    processes, cores = _layout()
    chip, core = divmod(index or 0, cores // processes)
    if not torch_xla._XLAC._xla_runtime_is_initialized():
        if runtime.device_type() == "TPU":
            os.environ.setdefault("TPU_VISIBLE_CHIPS", str(chip))
        pjrt.initialize_singleprocess()
    if runtime.addressable_device_count() == cores:
        core = index or 0
    elif os.environ.get("TPU_VISIBLE_CHIPS", str(chip)) != str(chip) and index:
        raise SetupError(
            f"xla:{index} is on chip {chip}, but this process is bound to TPU_VISIBLE_CHIPS="
            f"{os.environ['TPU_VISIBLE_CHIPS']}. Choose the core before anything else uses the TPU."
        )
    return comm.alone(torch_xla.device(core))  # which also makes it the default


def _spmd_world() -> World:
    runtime = _runtime()
    import torch_xla

    if _pod():
        raise SetupError("Strategy 'xla-spmd' runs on one host, and this is a pod. Use strategy='xla'.")
    if not runtime.is_spmd():
        # torch_xla warns of a late switch and tries it. On its CPU device the next read then crashes the process.
        if runtime.device_type() == "CPU" and torch_xla._XLAC._xla_get_spmd_config_is_locked():
            raise SetupError(
                "This process has already used an XLA device, so it cannot switch to 'xla-spmd'. Use that strategy "
                "first in a new process, and leave the model on the CPU until then."
            )
        runtime.use_spmd()
    return comm.alone(torch_xla.device())


def _core_worlds(across: World | None, timeout: float) -> list[World]:
    """A World for each core of this process. `across` joins the job's processes on the host side."""
    runtime = _runtime()
    import torch_xla
    from torch_xla._internal import pjrt

    from abreast.backends.xla.transport import XLATransport

    needed, cores_here = _layout()
    if across is not None and across.local_size != needed:
        raise SetupError(
            f"This host's {cores_here} XLA cores take {needed} process(es), but the launcher started "
            f"{across.local_size}. Start that many, or run the script with plain python and devices='xla'."
        )
    # A core that waits in a collective holds one of XLA's threads, of which there are only as many as CPUs.
    os.environ.setdefault("XLA_THREAD_POOL_SIZE", str(max(os.cpu_count() or 1, 2 * cores_here)))
    pjrt.initialize_multiprocess(*((across.local_rank, across.local_size) if across else (0, 1)))
    devices = torch_xla.devices()
    ordinals = [torch_xla._XLAC._xla_get_device_ordinal(str(device)) for device in devices]
    if across is not None:
        ordinals = [ordinal for theirs in across.all_gather_object(ordinals) for ordinal in theirs]
    cores = runtime.global_device_count()
    if cores > len(ordinals):
        raise SetupError(
            f"XLA has {cores} cores, but only {len(ordinals)} have joined. Run the same command on every host."
        )
    linked = sorted(ordinals) == list(range(cores))

    def wrap(host: Transport, device: torch.device) -> XLATransport:
        return XLATransport(host, device, [ordinals] if linked else [], ordinals)

    return thread_worlds(devices, across=across, timeout=timeout, wrap=wrap)
