import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from abreast import comm
from abreast.backends.threads.transport import thread_worlds
from tests.comm.ranks import error_of, launch


def in_threads(worlds, function):
    def run(world):
        with comm.using(world):
            return function(world)

    try:
        with ThreadPoolExecutor(len(worlds)) as pool:
            return list(pool.map(run, worlds))
    finally:
        for world in worlds:
            comm.close(world)


def two_nodes(world, path):
    """Ranks 0 and 1 on one node, and rank 2 on another."""
    place = {"local_rank": world.rank % 2, "local_size": 2 - world.rank // 2, "node_rank": world.rank // 2}
    store = torch.distributed.FileStore(str(path), -1)
    return comm.connect(store, rank=world.rank, size=3, **place, device="cpu", timeout=100, loopback=True)


def test_each_node_has_a_group_that_one_rank_may_ask_for_alone(tmp_path):
    def work(world):
        job = two_nodes(world, tmp_path / "store")
        size = job.node.size if job.rank == 1 else None
        return comm.transport_name(job), size, job.node.all_gather_object(job.rank)

    assert launch(work, size=3) == [("gloo", None, [0, 1]), ("gloo", 2, [0, 1]), ("gloo", None, [2])]


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_unequal_numbers_of_threads_in_two_processes_make_one_world(transport):
    def on_thread(world):
        assert comm.current() is world and world.self_test() > 200
        pair = world.split([[0, 1], [2]])
        world.barrier()
        return world.rank, world.size, error_of(pair.barrier if world.rank == 0 else world.barrier)

    def work(across):
        results = in_threads(thread_worlds(["cpu"] * (1 + across.rank), across, timeout=100), on_thread)
        assert comm.current() is across and across.all_reduce(1) == 2
        return results

    results = [result for process in launch(work, transport=transport) for result in process]
    assert [result[:2] for result in results] == [(0, 3), (1, 3), (2, 3)]
    assert all("rank 0: barrier() in the group [0, 1]" in message for *_, message in results)


def test_threads_that_take_turns_have_the_hosts_generator_to_themselves():
    def work(world):
        draws = []
        for _ in range(20):
            random.random()
            with comm.taking_turns(world):
                random.seed(world.rank)
                draws.append([random.random() for _ in range(5000)][-1])
        return comm.shares_process(world), set(draws)

    generators = [random.Random(rank) for rank in range(3)]
    expected = [(True, {[generator.random() for _ in range(5000)][-1]}) for generator in generators]
    before = random.getstate()
    assert in_threads(thread_worlds(["cpu"] * 3, timeout=100), work) == expected
    random.setstate(before)


def test_abort_wakes_the_siblings():
    def work(world):
        return comm.abort(world, "rank 1 raised") if world.rank == 1 else error_of(world.barrier)

    assert in_threads(thread_worlds(["cpu"] * 3, timeout=100), work) == ["rank 1 raised", None, "rank 1 raised"]
