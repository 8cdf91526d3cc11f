"""Models, optimizers and steps with habits of their own."""

import copy
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast.errors import AbreastWarning, SetupError
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd, plain_loop
from tests.support.training import fit


class HomeMade(torch.optim.Optimizer):
    """It keeps the last gradient without copying it, a counter in an attribute, and a float64 sum."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.count = 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["sum"] = state.get("sum", 0) + parameter.grad.double() / 3
            parameter -= 0.1 * (parameter.grad + state.get("last", 0)) / self.count
            state["last"] = parameter.grad


def test_a_home_made_optimizer_keeps_its_gradients_and_its_counter():
    model, expected = make_model(), make_model()
    plain_loop(expected, HomeMade(expected.parameters()), make_loader(), 2)
    fit(model, HomeMade(model.parameters()), layout=(2, None), epochs=1).fit(make_loader(), epochs=2)
    assert_same_weights(model, expected)


def test_a_state_wider_than_its_parameter_is_not_rounded_on_the_way_back():
    model = make_model(dtype=torch.float32)
    optimizer = HomeMade(model.parameters())
    fit(model, optimizer, layout=(2, None), data=make_loader(dtype=torch.float32))
    total = optimizer.state[model[0].weight]["sum"]
    assert total.dtype is torch.float64
    assert not torch.equal(total, total.float().double())


def test_a_gradient_that_the_loop_keeps_is_not_overwritten():
    def two_gradients():
        engine = abreast.Engine(make_model())
        batch = next(engine.batches(make_loader()))
        engine.backward(batch, loss_of)
        first = engine.model[0].weight.grad
        engine.backward(batch, lambda model, piece: 2 * loss_of(model, piece))
        return first, engine.gradients()["0.weight"]

    first, second = abreast.launch(two_gradients, devices=2)[0]
    torch.testing.assert_close(2 * first, second)


def test_metrics_follow_the_first_optimizers_step_in_training_and_validation():
    def step(offset):
        return lambda model, batch: abreast.Output(loss_of(model, batch), (batch[1] + offset) % 3, batch[1])

    model = make_model()
    optimizers = {"right": make_sgd(model[0]), "wrong": make_sgd(model[2])}
    options = {"every": {"right": 3}, "metrics": {"accuracy": abreast.metrics.Accuracy()}, "val": make_loader()}
    row = fit(model, optimizers, {"wrong": step(1), "right": step(0)}, **options).history[-1]
    assert row["accuracy"] == row["val_accuracy"] == 1


def test_a_frozen_teacher_stays_in_eval_mode_beside_a_pretrained_student():
    nets = {"student": make_model().eval(), "teacher": make_model().eval().requires_grad_(False)}
    fit(nets, make_sgd(nets["student"]), lambda nets, batch: loss_of(nets["student"], batch))
    assert (nets["student"].training, nets["teacher"].training) == (True, False)


@pytest.mark.parametrize("precision", ["O3", "bf16-true"])
def test_evaluation_in_half_precision_leaves_the_model_as_it_was(precision):
    model, criterion = make_model(nn.BatchNorm1d(8), dtype=torch.float32), nn.CrossEntropyLoss(torch.ones(3))
    before = copy.deepcopy(model)
    trainer = abreast.Trainer(
        model, step=lambda model, batch: criterion(model(batch[0]), batch[1]), precision=precision
    )
    assert trainer.evaluate(make_loader(dtype=torch.float32))["loss"] > 0
    assert_same_weights(model, before, 0)


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("late", None)
        self.register_buffer("resized", torch.zeros(1))

    def forward(self, x):
        self.late, self.resized = torch.ones(2), torch.ones(3)
        return x


def test_buffers_that_workers_fill_in_or_resize_come_back():
    model = make_model(Growing())
    fit(model, layout=(2, None))
    assert (model[1].late.tolist(), model[1].resized.tolist()) == ([1] * 2, [1] * 3)


def test_a_layer_added_in_the_workers_comes_back():
    class Adder(abreast.callbacks.Callback):
        def on_fit_end(self, run):
            run.model.append(nn.Linear(3, 3))

    model, expected = make_model(), make_model()
    plain_loop(expected, make_sgd(expected), make_loader(), 2)
    fit(model, layout=(2, None), callbacks=[Adder()])
    assert_same_weights(model[:3], expected)
    assert model[3].weight.shape == (3, 3)


def test_master_weights_compile_into_one_graph():
    graphs = []
    torch.compiler.reset()
    options = {"backend": lambda graph, inputs: graphs.append(graph) or graph.forward, "fullgraph": True}
    data = make_loader(32, dtype=torch.float32)
    fit(make_model(dtype=torch.float32), data=data, precision="bf16-master", compile=options)
    assert len(graphs) == 1


def test_what_would_silently_do_nothing_is_warned_of():
    with pytest.warns(AbreastWarning, match="return its loss"):
        fit(make_model(), step=lambda model, batch: None)
    with pytest.warns(AbreastWarning, match="compile=True had no effect"):
        fit(make_model(), step=lambda model, batch: loss_of(model.forward, batch), compile={"backend": "eager"})
    model = make_model()
    optimizer = make_sgd(model)
    model[2] = nn.Linear(8, 3).double()
    with pytest.warns(AbreastWarning, match=r"No optimizer holds \['2.weight'"):
        fit(model, optimizer)
    head = nn.BatchNorm1d(3).double()
    with pytest.warns(AbreastWarning, match=r"BatchNorm1d\.running_mean"):
        fit(make_model(), step=lambda model, batch: F.cross_entropy(head(model(batch[0])), batch[1]), layout=(2, None))


def test_what_cannot_work_is_named():
    model = make_model()
    with pytest.raises(SetupError, match=r"eps.*O2"):
        fit(model, torch.optim.Adam(model.parameters()), precision="O3")
    with pytest.raises(SetupError, match="max_norm"):
        fit(nn.Embedding(3, 2, max_norm=1), step=lambda model, batch: model(batch[1]).mean(), layout=(2, None))
    with pytest.raises(RuntimeError, match=r"take `loss.backward\(\)` out"):
        fit(model, step=lambda model, batch: (loss := loss_of(model, batch)).backward() or loss)


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="TorchScript does not support this Python")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("size", [None, 3])
def test_torchscript_layers_with_buffers_and_frozen_parameters(size):
    def build(convert):
        model = make_model(nn.Linear(8, 8), nn.Linear(8, 8).requires_grad_(False), nn.BatchNorm1d(8).eval())
        return nn.Sequential(model[0], *map(convert, model[1:4]), *model[4:])

    torch.manual_seed(0)
    model = build(torch.jit.script)
    torch.manual_seed(0)
    expected = build(lambda layer: layer)
    fit(model, layout=(1, size), val=make_loader())
    plain_loop(expected, make_sgd(expected), make_loader(), 2)
    assert_same_weights(model, expected)


def test_expanded_buffers_and_inference_tensors_resume_and_come_back_from_workers(tmp_path):
    def build():
        model = make_model()
        model[0].register_buffer("ids", torch.arange(4).expand(2, 4))
        with torch.inference_mode():
            model[0].teacher = make_model(seed=1).requires_grad_(False)
        return model

    def train(model, **options):
        abreast.Trainer(model, make_sgd(model), run_dir=tmp_path, step=loss_of, progress=False, **options).fit(
            make_loader(), epochs=options["devices"], resume=True
        )

    train(build(), devices=1)
    train(model := build(), devices=2)
    plain_loop(expected := build(), make_sgd(expected), make_loader(), 2)
    assert_same_weights(model, expected)


@pytest.mark.filterwarnings("error::abreast.errors.AbreastWarning")
def test_a_dead_proxy_in_the_model_and_the_step():
    model, expected, loader = make_model(), make_model(), make_loader()
    dead = vars(model)["owner"] = weakref.proxy(nn.Identity())
    fit(model, step=lambda model, batch: loss_of(model, batch) * (dead is not None), layout=(1, 3), data=loader)
    plain_loop(expected, make_sgd(expected), make_loader(), 2)
    assert_same_weights(model, expected)
