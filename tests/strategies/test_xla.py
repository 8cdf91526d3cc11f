"""A replica on each of XLA's cores, which on its CPU device are threads of one worker."""

import contextlib
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast.comm import set_timeout
from abreast.errors import CollectiveError
from tests.reference import loss_of, make_loader, make_sgd, plain_loop
from tests.strategies import matrix, on_xla
from tests.support.backends import require
from tests.support.processes import wait_for

pytestmark = pytest.mark.backend


def conformance(bench):
    world = abreast.world()
    assert (world.size, world.local_rank, world.device) == (4, world.rank, torch.device("xla", world.rank))
    assert "transport='xla'" in repr(world)
    assert world.self_test() > 200


def tensors_are_summed_without_leaving_the_cores(bench):
    from torch_xla.debug import metrics

    world = abreast.world()
    values = torch.full((3,), world.rank + 1.0).to(world.device)
    world.barrier()
    reads = metrics.metric_data("TransferFromDeviceTime")[0]
    results = world.all_reduce(values), world.all_gather(values), world.broadcast(values, 2)
    world.all_gather_object("text")
    assert metrics.metric_data("TransferFromDeviceTime")[0] == reads
    world.barrier()
    assert [result.sum().item() for result in results] == [30, 30, 9]


def groups_may_be_uneven_nested_and_out_of_step(bench):
    world = abreast.world()
    mine = torch.tensor([world.rank + 1.0]).to(world.device)
    group = world.split([[0, 1, 3], [2]])
    if world.rank != 2:
        assert group.all_gather(mine).tolist() == [1, 2, 4]
        assert group.split([[0, 2], [1]]).all_reduce(mine).item() == (2 if world.rank == 1 else 5)
    assert world.broadcast(mine, 3).item() == 4


def a_tensor_may_be_on_the_host_of_one_rank_only(bench):
    world = abreast.world()
    total = world.all_reduce(torch.ones(2).to("cpu" if world.rank == 1 else world.device))
    assert total.tolist() == [4, 4] and total.is_cpu == (world.rank == 1)


def a_gather_in_the_step_gives_the_whole_batch_s_gradient(bench):
    def contrast(model, batch, gather=lambda rows: rows):
        left, right = gather(model(batch[0])), gather(model(batch[0].flip(1)))
        return F.cross_entropy(left @ right.T, torch.arange(len(left), device=left.device))

    model, expected, loader = bench.model(), bench.model(), make_loader(9, 6)
    bench.trainer(model, make_sgd(model), lambda *given: contrast(*given, abreast.world().all_gather)).fit(loader)
    plain_loop(expected, make_sgd(expected), loader, loss=contrast)
    bench.same(model, expected)


def synchronised_batchnorm_equals_the_plain_loop(bench):
    model, expected = (nn.Sequential(nn.BatchNorm1d(5, dtype=bench.dtype), bench.model()) for _ in range(2))
    bench.trainer(abreast.sync_batchnorm(model), make_sgd(model)).fit(make_loader(9, 6))
    plain_loop(expected, make_sgd(expected), make_loader(9, 6))
    bench.same(model, expected)


def a_head_that_no_piece_used_does_not_decay(bench):
    def step(models, batch):
        return loss_of(models["even" if abreast.position().piece % 2 == 0 else "odd"], batch)

    def whole(models, batch):
        halves = zip(("even", "odd"), *(values.chunk(2) for values in batch), strict=True)
        return sum(loss_of(models[name], half) for name, *half in halves) / 2

    model, expected = (nn.ModuleDict({name: bench.model() for name in ("even", "odd", "unused")}) for _ in range(2))
    bench.trainer(model, make_sgd(model, weight_decay=0.1), step, micro_batch_size=4).fit(make_loader(16, 8))
    plain_loop(expected, make_sgd(expected, weight_decay=0.1), make_loader(16, 8), loss=whole)
    bench.same(model, expected)


def a_rank_that_never_comes_is_a_timeout(bench):
    world = abreast.world()
    world.barrier()
    if world.rank != 3:
        set_timeout(world, 2)
        with pytest.raises(CollectiveError, match="reached the timeout of 2 s"):
            world.all_reduce(torch.ones(2, device=world.device))


CASES = [
    conformance,
    tensors_are_summed_without_leaving_the_cores,
    groups_may_be_uneven_nested_and_out_of_step,
    a_tensor_may_be_on_the_host_of_one_rank_only,
    a_gather_in_the_step_gives_the_whole_batch_s_gradient,
    synchronised_batchnorm_equals_the_plain_loop,
    a_head_that_no_piece_used_does_not_decay,
    on_xla.ties_loss_module_and_optimizer_state_move_too,
    on_xla.a_warm_step_compiles_nothing_and_reads_once,
    a_rank_that_never_comes_is_a_timeout,  # last, since it breaks the world
]


def on_each_core(folder):
    outcomes = {**matrix.run_cases("xla", folder), **on_xla.attempt(CASES, folder)}
    (folder / f"rank{abreast.world().rank}.json").write_text(json.dumps(outcomes))
    (folder / f"rank{abreast.world().rank}.done").touch()
    wait_for(lambda: len(list(folder.glob("*.done"))) == 4)


def on_all_cores(folder):
    with contextlib.suppress(CollectiveError):  # the last case has broken the world, which carries the results
        abreast.launch(on_each_core, folder, devices="xla", timeout=120)
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(4)]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    require("xla")
    return on_xla.in_new_interpreter(on_all_cores, tmp_path_factory.mktemp("xla"), cores=4)


@pytest.mark.parametrize("feature", matrix.CASES)
def test_feature_equals_the_plain_loop(outcomes, feature):
    matrix.assert_cell("xla", feature, outcomes)


@pytest.mark.parametrize("case", CASES)
def test_on_four_cores(outcomes, case):
    on_xla.assert_passed(case, outcomes)
