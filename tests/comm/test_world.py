"""Each case runs on three ranks of every transport. One launch per transport runs them all."""

import copy
import functools
import pickle
import threading
import traceback
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from abreast import comm
from abreast.backends.threads.transport import thread_worlds
from abreast.errors import AbreastWarning
from tests.comm.ranks import STRATEGIES, error_of, launch
from tests.support.processes import wait_for

Pair = namedtuple("Pair", "left right")
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def seeded(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@case
def the_conformance_suite_passes(world, folder):
    assert world.self_test() > 200
    assert world.split([[0, 2], [1]]).self_test() > 200


@case
def rows_of_0_1_and_4_are_joined_in_rank_order(world, folder):
    rows = torch.arange(10).view(5, 2)
    assert world.all_gather(rows.split([0, 1, 4])[world.rank]).equal(rows)
    assert world.all_gather(rows.T.split([4, 0, 1], 1)[world.rank], dim=1).equal(rows.T)
    assert world.all_gather(torch.tensor(world.rank == 1)).tolist() == [False, True, False]
    assert world.all_gather(torch.tensor(7) if world.rank else torch.tensor([1, 2])).tolist() == [1, 2, 7, 7]
    assert world.all_gather(torch.zeros(0, 3)).shape == (0, 3)


@case
def autocast_changes_no_dtype(world, folder):
    for active, dtype in ((torch.bfloat16, torch.float16), (torch.float16, torch.bfloat16)):
        x = torch.ones(world.rank + 1, dtype=dtype, requires_grad=True)
        with torch.autocast("cpu", dtype=active):
            rows = world.all_gather(x)
            rows.sum().backward()
            assert world.all_gather(x[0], stack=True).dtype == world.all_to_all(x).dtype == dtype
            assert torch.is_autocast_enabled("cpu")
        assert (rows.dtype, rows.tolist(), x.grad.unique().tolist()) == (dtype, [1] * 6, [3])


@case
def numpy_numbers_count_as_python_s(world, folder):
    mine = (np.int32(2), np.float32(0.5), np.bool_(False)) if world.rank else (1, 0.25, True)
    assert [total.item() for total in world.all_reduce(mine)] == [5, 1.25, True]


@case
def a_gather_fills_out(world, folder):
    out = torch.zeros(3, 2)
    assert world.all_gather(torch.full((2,), float(world.rank)), stack=True, out=out) is out
    assert out.tolist() == [[0, 0], [1, 1], [2, 2]]
    assert "(3, 2)" in error_of(world.all_gather, torch.ones(2), out=out, kind=ValueError)


@case
def containers_keep_their_types_and_numbers_become_tensors(world, folder):
    result = world.all_reduce(Pair({"a": torch.ones(2), "none": None}, [world.rank, 0.1]))
    assert type(result) is Pair
    assert result.left["a"].tolist() == [3, 3] and result.left["none"] is None
    assert [x.item() for x in result.right] == [3, 0.1 + 0.1 + 0.1]
    assert world.all_reduce({}) == {}


@case
def means_of_integers_and_halves_are_right(world, folder):
    assert_close(
        world.all_reduce(torch.tensor(200 + (world.rank == 0), dtype=torch.uint8), "mean").item(),
        601 / 3,
        rtol=1e-6,
        atol=0,
    )
    assert world.all_reduce(torch.tensor(60000, dtype=torch.float16), "mean").item() == 60000


@case
def min_and_max_keep_a_nan_from_any_rank(world, folder):
    for length in (3, 100_000):
        x = torch.zeros(length)
        x[world.rank] = torch.nan
        assert world.all_reduce(x, "max")[:3].isnan().all() and world.all_reduce(x, "min")[:3].isnan().all()


@case
def sums_have_the_same_bits_on_all_ranks_and_in_every_run(world, folder):
    for length in (7, 40_000, 700_001):
        inputs = [seeded(rank, length).float() * 10**rank for rank in range(3)]
        buffer, results = comm.summable(world, length + 5, torch.float32), []
        for flat in (buffer[5:], torch.empty(length), buffer[5:]):
            totals = torch.tensor([world.rank, 2.0**40], dtype=torch.float64)
            comm.sum_in_place(world, [flat.copy_(inputs[world.rank]), totals, torch.zeros(0)], "test")
            assert totals.tolist() == [3, 3 * 2.0**40]
            results.append(flat.clone())
        assert_close(results[0], sum(inputs))
        assert buffer[:5].tolist() == [0] * 5
        assert all(result.equal(results[0]) for result in world.all_gather(torch.stack(results)))


@case
def a_large_result_is_not_overwritten_while_any_view_of_it_lives(world, folder):
    kept = []
    for step in range(6):
        result = world.all_reduce(torch.full((300_000,), float(step)))
        if step % 2:
            kept.append(result[-1:].numpy())
    assert [view.item() for view in kept] == [3, 9, 15]


@case
def one_rank_may_start_its_sums_before_a_collective_and_another_after(world, folder):
    for _ in range(3):
        flats = [torch.full((length,), float(world.rank)) for length in (5, 5, 90_000)]
        start = functools.partial(comm.sum_in_place, world, label="bucket", async_op=True)
        handles = [start([flat]) for flat in flats[: world.rank]]
        assert world.all_gather(torch.tensor(world.rank)).tolist() == [0, 1, 2]
        handles += [start([flat]) for flat in flats[world.rank :]]
        for handle in handles:
            handle.wait()
        assert all(flat.eq(3).all() for flat in flats)


@case
def an_asynchronous_call_returns_before_the_others_join(world, folder):
    if world.rank:
        wait_for((folder / "started").exists)
    x = torch.ones(2)
    handle = world.all_reduce(x, async_op=True)
    x.zero_()
    (folder / "started").touch()
    assert handle.wait().tolist() == [3, 3] and handle.wait() is handle.wait()


@case
def objects_of_any_size_and_kind_travel(world, folder):
    mine = {"text": "x" * 700_000 * world.rank, "view": torch.arange(6.0).bfloat16()[::2], "call": lambda: 5}
    gathered = world.all_gather_object(mine, async_op=True).wait()
    assert [len(value["text"]) for value in gathered] == [0, 700_000, 1_400_000]
    assert all(value["view"].equal(mine["view"]) and value["call"]() == 5 for value in gathered)
    assert world.broadcast_object(world.rank, src=2) == 2
    assert world.broadcast(torch.tensor(world.rank), src=2) == 2


@case
def an_object_that_cannot_be_pickled_is_an_error_everywhere(world, folder):
    value = threading.Lock() if world.rank == 1 else 0
    assert "rank 1 cannot pickle" in error_of(world.all_gather_object, value, kind=TypeError)
    assert "rank 1 cannot pickle" in error_of(world.broadcast_object, value, 1, kind=TypeError)


@case
def disagreements_give_every_rank_the_same_error_and_the_world_goes_on(world, folder):
    odd = world.rank == 1
    for call, shown in (
        (lambda: world.all_reduce(torch.ones(2, dtype=torch.int32 if odd else None)), "rank 1: all_reduce(int32"),
        (lambda: world.all_gather(torch.ones(2, 4 if odd else 3)), "rank 1: all_gather(float32 of shape (2, 4)"),
        (lambda: world.all_gather(torch.ones(1 + odd), stack=True), "rank 2: all_gather(float32 of shape (1,)"),
        (lambda: world.all_reduce(torch.ones(1), "max" if odd else "sum"), "op='max'"),
        (lambda: world.all_reduce({"b" if odd else "a": 1}), "['b']: int64"),
        (lambda: world.all_reduce("text" if odd else torch.ones(1)), "is a str"),
        (lambda: world.broadcast(torch.ones(1), src=7 if odd else 0), "src=7"),
        (lambda: world.split([[0, 1], [2]] if odd else [[0], [1, 2]]), "[[0, 1], [2]]"),
        (lambda: world.barrier() if odd else world.all_reduce(torch.ones(500_000)), "rank 1: barrier()"),
        (lambda: world.all_gather(torch.ones(2, 1 + odd), async_op=True).wait(), "(2, 2)"),
        (lambda: comm.sum_in_place(world, [torch.ones(99_999 + odd)], "test"), "(100000,)"),
    ):
        message = error_of(call)
        assert shown in message and message.count("test_world.py:") == 3, message
        assert world.all_gather_object(message) == [message] * 3


@case
def bad_arguments_name_the_cause(world, folder):
    x, loop = torch.ones(2), []
    loop.append(loop)
    assert "from 0 to 2" in error_of(world.broadcast, x, src=3, kind=ValueError)
    assert "from 0 to 2" in error_of(world.broadcast_object, x, src=-1, kind=ValueError)
    assert "'product'" in error_of(world.all_reduce, x, "avg", kind=ValueError)
    assert "'product'" in error_of(world.all_reduce, x, ["sum"], kind=ValueError)
    assert "dim=1" in error_of(world.all_gather, x, dim=1, kind=ValueError)
    assert "nested" in error_of(world.all_reduce, loop, kind=ValueError)
    assert "dense" in error_of(world.all_reduce, x.to_sparse(), kind=TypeError)
    assert "no max" in error_of(world.all_reduce, x.cfloat(), "max", kind=TypeError)
    for groups in ([[0, 1]], [[0, 1], [1, 2]], [[0, 1, 2], []], [[0, 1, 2, 3]], [0, 1, 2], 2, [["0", 1, 2]]):
        assert "exactly once" in error_of(world.split, groups, kind=ValueError)


@case
def groups_have_their_own_ranks_and_can_be_split_again(world, folder):
    group = world.split([[2, 0], [1]])
    assert (group.rank, group.size, group.is_main) == [(0, 2, True), (0, 1, True), (1, 2, False)][world.rank]
    assert group.broadcast_object(world.rank, src=group.size - 1) == [2, 1, 2][world.rank]
    assert group.split([[rank] for rank in range(group.size)]).all_reduce(world.rank) == world.rank
    assert world.split([[1], [0, 2]]) is group
    assert world.node.size == 3


@case
def the_main_rank_goes_first(world, folder):
    with world.main_first():
        if world.is_main:
            (folder / "download").write_text("done")
        assert (folder / "download").read_text() == "done"
    assert world.on_main(lambda offset: world.rank + offset, offset=10) == 10
    message = error_of(world.on_main, lambda: 1 / 0, kind=ZeroDivisionError if world.is_main else RuntimeError)
    assert "division by zero" in message

    def fail_first():
        with world.main_first():
            raise OSError(f"no network on {world.rank}")

    assert "no network on 0" in error_of(fail_first, kind=OSError if world.is_main else RuntimeError)


@case
def gradients_are_those_of_the_sum_of_the_ranks_losses(world, folder):
    calls = {
        "gather": (lambda x: world.all_gather(x, 1), lambda xs, rank: torch.cat(xs, 1)),
        "stack": (lambda x: world.all_gather(x, stack=True, async_op=True).wait(), lambda xs, rank: torch.stack(xs)),
        "sum": (world.all_reduce, lambda xs, rank: sum(xs)),
        "mean": (lambda x: world.all_reduce(x, "mean"), lambda xs, rank: sum(xs) / 3),
        "max": (lambda x: world.all_reduce(x, "max"), lambda xs, rank: torch.stack(xs).amax(0)),
        "product": (lambda x: world.all_reduce(x, "product"), lambda xs, rank: torch.stack(xs).prod(0)),
        "scatter": (world.reduce_scatter, lambda xs, rank: sum(xs).tensor_split(3)[rank]),
        "swap": (world.all_to_all, lambda xs, rank: torch.cat([x.tensor_split(3)[rank] for x in xs])),
    }
    for name, (call, oracle) in calls.items():
        xs = [seeded(rank, 4, 2).requires_grad_() for rank in range(3)]
        firsts = torch.autograd.grad(
            sum((oracle(xs, r) * (r + 1)).sin().sum() for r in range(3)), xs, create_graph=True
        )
        seconds = torch.autograd.grad(sum(first.square().sum() for first in firsts), xs)
        x = xs[world.rank]
        (first,) = torch.autograd.grad((call(x).mul(1).mul_(world.rank + 1)).sin().sum(), x, create_graph=True)
        assert_close(first, firsts[world.rank], msg=name)
        assert_close(torch.autograd.grad(first.square().sum(), x)[0], seconds[world.rank], msg=name)


@case
def a_rank_with_nothing_to_gather_still_returns_the_others_gradient(world, folder):
    x = torch.ones(2, 1, requires_grad=True) if world.rank else torch.zeros(0, 1)
    world.all_gather(x).sum().backward()
    assert world.rank == 0 or x.grad.tolist() == [[3], [3]]


@case
def a_filler_adds_nothing_forward_or_backward(world, folder):
    present = world.rank != 1
    x = (seeded(world.rank, 2) if present else torch.full((2,), torch.nan, dtype=torch.float64)).requires_grad_()
    real = torch.stack([seeded(0, 2), seeded(2, 2)])
    group = world.split([[0, 1], [2]])
    with comm.taking_part(world, present) as tape:
        assert not tape.used and tape.anchor() is None
        for op, expected in {
            "mean": real.mean(0),
            "min": real.amin(0),
            "max": real.amax(0),
            "product": real.prod(0),
        }.items():
            assert_close(world.all_reduce(x.detach(), op), expected)
        assert world.all_reduce(torch.tensor(world.rank != 1), "min")
        assert world.all_gather_object(world.rank) == [0, 2]
        assert len(group.all_gather(x.detach())) == 2
        gathered = world.all_gather(x, stack=True)
        loss = gathered.sum() + F.relu(world.all_reduce(x).abs()).sum() * 0
        (loss + tape.anchor() if present else tape.anchor()).backward()
    assert_close(gathered.detach(), real)
    assert tape.used and x.grad.tolist() == ([2, 2] if present else [0, 0])


@case
def collectives_work_in_and_after_inference_mode(world, folder):
    with torch.inference_mode():
        group = world.split([[0, 1, 2]])
        assert group.all_reduce(torch.ones(13)).sum() == 39
    assert group.all_reduce(torch.ones(13)).sum() == group.all_reduce(torch.ones(13)).sum() == 39


def run_cases(world, folder):
    """A rank that fails leaves the others out of step, so nothing runs after a failure."""
    for name, function in CASES.items():
        try:
            function(world, folder)
        except Exception:
            comm.abort(world, f"rank {world.rank} failed")
            return name, traceback.format_exc()
    return None, ""


@pytest.fixture(scope="module", params=STRATEGIES)
def outcomes(request, tmp_path_factory):
    return launch(run_cases, tmp_path_factory.mktemp("ranks"), size=3, transport=request.param)


@pytest.mark.parametrize("name", CASES)
def test_on_three_ranks(outcomes, name):
    order = [*CASES, None]
    first = min((failed for failed, _ in outcomes), key=order.index)
    if order.index(first) < order.index(name):
        pytest.skip(f"{first} failed")
    assert first != name, "\n".join(trace for _, trace in outcomes)


@pytest.mark.parametrize("transport", ["shm", "gloo"])
@pytest.mark.parametrize("size", [2, 5])
def test_the_conformance_suite_passes_at_other_sizes(transport, size):
    assert min(launch(lambda world: world.self_test(), size=size, transport=transport)) > 200


def test_one_rank_alone_passes_the_conformance_suite():
    assert comm.alone().self_test() > 200


def test_a_warning_and_a_line_appear_once_and_on_the_main_rank_only(capsys):
    worlds = thread_worlds(["cpu", "cpu"])
    with pytest.warns(AbreastWarning) as caught:
        for world in worlds * 2:
            world.warn("once")
            world.warn(f"from {world.rank}")
    for world in worlds:
        world.print("line", world.rank)
        comm.close(world)
    assert [str(warning.message) for warning in caught] == ["once", "from 0"]
    assert capsys.readouterr().out == "line 0\n"


def test_a_world_is_not_copied_or_sent_to_another_process():
    world = comm.alone()
    assert copy.deepcopy([world])[0] is world
    with pytest.raises(TypeError, match=r"abreast\.world\(\)"):
        pickle.dumps(world)
