"""One program, sharded over a mesh of XLA's cores."""

import pytest
from torch import nn

from abreast.errors import SetupError
from abreast.strategies import XLASPMD
from tests.reference import loss_of, make_loader, make_sgd, plain_loop
from tests.strategies import matrix, on_xla
from tests.support.backends import require

pytestmark = pytest.mark.backend


def shard_shapes(tensor):
    from torch_xla.distributed.spmd import XLAShardedTensor

    return [tuple(shard.data.shape) for shard in XLAShardedTensor(tensor.detach()).local_shards]


def each_core_gets_part_of_the_batch_and_batchnorm_sees_all(bench):
    def step(model, batch):
        shapes.append(shard_shapes(batch[0]))
        return loss_of(model, batch)

    shapes = []
    model, expected = (nn.Sequential(nn.BatchNorm1d(5, dtype=bench.dtype), bench.model()) for _ in range(2))
    bench.trainer(model, make_sgd(model), step).fit(make_loader(19, 12))
    plain_loop(expected, make_sgd(expected), make_loader(19, 12))
    bench.same(model, expected)
    assert shapes == [[(3, 5)] * 4, [(2, 5)] * 4]


def parameters_are_sharded_as_asked_and_resume(bench):
    def step(model, batch):
        shapes.append((shard_shapes(batch[0]), shard_shapes(model[2].weight)))
        return loss_of(model, batch)

    def partition(name, parameter):
        return ("model", None) if name == "2.weight" else None

    shapes, strategy = [], XLASPMD(mesh={"data": 2, "model": 2}, partition=partition)
    for epochs in (1, 2):
        model = bench.model()
        trainer = bench.trainer(model, make_sgd(model), step, strategy=strategy, run_dir=bench.folder / "sharded")
        trainer.fit(make_loader(16), epochs=epochs, resume=True)
    expected = bench.model()
    plain_loop(expected, make_sgd(expected), make_loader(16), 2)
    bench.same(model, expected)
    assert shapes == [([(4, 5)] * 4, [(4, 8)] * 4)] * 4


def a_mesh_or_partition_that_does_not_fit_is_refused(bench):
    for words, options in (
        ("6 places, but XLA has 4", {"strategy": XLASPMD(mesh={"data": 2, "model": 3})}),
        ("'0.weight', of shape", {"strategy": XLASPMD(partition=lambda *_: ("data",))}),
        (r"axes \['data'\]", {"strategy": XLASPMD(partition=lambda *_: ("model", None))}),
        ("no axis twice", {"strategy": XLASPMD(partition=lambda *_: ("data", "data"))}),
        ("uses all 4 cores", {"devices": 2}),
        ("cannot undo", {"strategy": "xla", "devices": 1}),
    ):
        model = bench.model()
        with pytest.raises(SetupError, match=words):
            bench.trainer(model, make_sgd(model), **options).fit(bench.loader())
        assert all(parameter.is_cpu for parameter in model.parameters())


CASES = [
    each_core_gets_part_of_the_batch_and_batchnorm_sees_all,
    parameters_are_sharded_as_asked_and_resume,
    a_mesh_or_partition_that_does_not_fit_is_refused,
    on_xla.ties_loss_module_and_optimizer_state_move_too,
    on_xla.a_warm_step_compiles_nothing_and_reads_once,
]


def on_a_mesh(folder):
    return {**matrix.run_cases("xla-spmd", folder), **on_xla.attempt(CASES, folder, "xla-spmd")}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    require("xla")
    return on_xla.in_new_interpreter(on_a_mesh, tmp_path_factory.mktemp("spmd"), cores=4)


@pytest.mark.parametrize("feature", matrix.CASES)
def test_feature_equals_the_plain_loop(outcomes, feature):
    matrix.assert_cell("xla-spmd", feature, outcomes)


@pytest.mark.parametrize("case", CASES)
def test_on_a_mesh(outcomes, case):
    on_xla.assert_passed(case, outcomes)
