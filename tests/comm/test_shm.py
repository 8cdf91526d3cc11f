import gc
import os
import resource
import signal
import subprocess
import sys

import pytest
import torch

from abreast import comm
from abreast.errors import SetupError
from tests.comm.ranks import error_of, launch
from tests.support.processes import run, write_script


def mappings():
    """This process's shared memory: the lines of /proc/self/maps that are ours."""
    with open("/proc/self/maps") as file:
        return [line for line in file if "memfd:abreast-shared" in line]


def connect(world, path, transport):
    place = {"rank": world.rank, "size": world.size, "local_rank": world.rank, "local_size": world.size}
    store = torch.distributed.FileStore(str(path), -1)
    return comm.connect(store, **place, node_rank=0, device="cpu", transport=transport, timeout=100, loopback=True)


def test_the_memory_has_no_name_and_a_summable_is_freed_with_its_tensor():
    def work(world):
        gc.collect()
        before = len(mappings())
        view = comm.summable(world, 1000, torch.float32)[10:].fill_(1)
        gc.collect()
        comm.sum_in_place(world, [view], "test")
        held, total = mappings(), view.sum().item()
        del view
        gc.collect()
        return before, held, len(mappings()), total

    for before, held, after, total in launch(work):
        assert (len(held), after, total) == (before + 1, before, 1980)
        assert all(line.rstrip().endswith("(deleted)") for line in held)


def test_where_space_cannot_be_reserved_gloo_or_ordinary_memory_takes_over(tmp_path):
    def work(world):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))  # makes the reservation fail
        before = set(mappings())
        flat = comm.summable(world, 400_000, torch.float32).fill_(1)
        comm.sum_in_place(world, [flat], "test")
        assert flat.eq(2).all() and set(mappings()) <= before
        group, other = world.split([[0, 1]]), connect(world, tmp_path / "store", "auto")
        assert group.all_reduce(1) == other.all_reduce(1) == 2
        refusal = error_of(connect, world, tmp_path / "store", "shm", kind=SetupError)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        return comm.transport_name(group), comm.transport_name(other), "a few MB" in refusal

    assert launch(work) == [("gloo", "gloo", True)] * 2


@pytest.mark.backend
def test_a_containers_dev_shm_is_left_to_loader_workers_and_may_even_be_full(tmp_path):
    small = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"]
    if subprocess.run(["sh", "-c", '"$@"', "sh", *small, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    source = """
        import os, shutil, abreast, torch
        from abreast import comm
        from tests.launcher.jobs import fit, make_trainer, plain_weights
        from tests.reference import assert_same_weights

        def work():
            world = abreast.world()
            gradients = comm.summable(world, 7_500_000, torch.float32).fill_(1)  # 60 MB for both ranks
            for batch in torch.utils.data.DataLoader(torch.ones(2, 2_000_000), num_workers=1):
                gradients[:2_000_000] += batch[0]
            comm.sum_in_place(world, [gradients], "test")
            return comm.transport_name(world), gradients.double().sum().item()

        assert abreast.launch(work, devices=2) == [("shm", 23_000_000)] * 2
        with open("/dev/shm/ballast", "wb") as file:
            os.posix_fallocate(file.fileno(), 0, shutil.disk_usage("/dev/shm").free)
        assert_same_weights(fit(make_trainer(devices=2)), plain_weights())
    """
    run([*small, sys.executable, write_script(tmp_path, source)])


def test_more_ranks_than_cores_never_see_each_others_next_or_last_values():
    def work(world):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        flat = comm.summable(world, 5, torch.int64)
        for step in range(150):
            mine = torch.full((1 + step % 3,), step * 10 + world.rank)
            assert world.all_gather(mine).tolist() == [step * 10 + rank for rank in range(4) for _ in mine]
            comm.sum_in_place(world, [flat.fill_(step), mine], "test")
            assert flat.eq(4 * step).all() and mine.eq(40 * step + 6).all()

    launch(work, size=4)


def test_an_unknown_transport_lists_the_choices(tmp_path):
    with pytest.raises(SetupError, match="'auto', 'shm', 'torch'"):
        connect(comm.alone(), tmp_path / "store", "mpi")
