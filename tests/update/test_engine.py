"""The Engine alone, in a loop written by hand."""

import copy

import pytest
import torch
from torch import nn

import abreast
from abreast.errors import SetupError
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd, plain_loop


def own_loop(manual):
    model, loader = make_model(), make_loader()
    optimizer = make_sgd(model)
    engine = abreast.Engine(model, optimizer, loss_of, micro_batch_size=3, clip=None if manual else 0.2)
    losses = []
    for _ in range(2):
        for batch in engine.batches(loader):
            losses.append((engine.backward if manual else engine.update)(batch).loss)
            if manual:
                nn.utils.clip_grad_norm_(model.parameters(), 0.2)
                optimizer.step()
    return model.state_dict(), losses, (engine.step, engine.epoch), engine.evaluate(loader)["loss"]


@pytest.mark.parametrize("devices", [1, 2, 3])
@pytest.mark.parametrize("manual", [False, True])
def test_a_hand_written_loop_is_exact(devices, manual):
    expected = make_model()
    its_losses = plain_loop(expected, make_sgd(expected), make_loader(), 2, clip=0.2)
    for weights, losses, counts, evaluated in abreast.launch(own_loop, manual, devices=devices):
        assert_same_weights(weights, expected)
        assert losses == pytest.approx(its_losses, abs=1e-9)
        assert counts == (10, 2)
        assert evaluated == pytest.approx(loss_of(expected, make_loader().dataset.tensors).item(), abs=1e-9)


def test_the_state_dict_continues_in_the_middle_of_an_epoch():
    def engine_for(model):
        return abreast.Engine(model, make_sgd(model), loss_of, seed=3)

    def finish(engine):
        for batch in engine.batches(make_loader(shuffle=True)):
            engine.update(batch)
            if engine.step == 2:
                saved.append(copy.deepcopy(engine.state_dict()))
        return engine.weights()

    saved = []
    expected = finish(engine_for(make_model(nn.Dropout(0.5))))
    engine = engine_for(make_model(nn.Dropout(0.5), seed=9))
    engine.load_state_dict(saved[0])
    assert_same_weights(finish(engine), expected, 0)


def test_the_loops_own_random_numbers_are_not_disturbed():
    model = make_model(nn.Dropout(0.5))
    engine = abreast.Engine(model, make_sgd(model))
    torch.manual_seed(5)
    expected = [torch.rand(()) for _ in range(5)]
    torch.manual_seed(5)
    drawn = [engine.update(batch, loss_of) and torch.rand(()) for batch in engine.batches(make_loader(shuffle=True))]
    assert drawn == expected


def test_misuse_is_named():
    model = make_model()
    with pytest.raises(SetupError, match=r"abreast\.launch"):
        abreast.Engine(model, make_sgd(model), loss_of, devices=2)
    with pytest.raises(TypeError, match=r"engine\.batches"):
        abreast.Engine(model, make_sgd(model), loss_of).update(next(iter(make_loader())))
    engine = abreast.Engine(model, make_sgd(model), loss_of, clip=1)
    with pytest.raises(SetupError, match="does not clip"):
        engine.backward(next(engine.batches(make_loader())))


def test_an_error_after_the_backward_pass_leaves_the_buffers_at_the_last_finished_step():
    model, expected = (make_model(torch.nn.BatchNorm1d(8)) for _ in range(2))
    engine = abreast.Engine(model, make_sgd(model), loss_of)
    for batch in engine.batches(make_loader()):
        with pytest.raises(ZeroDivisionError):
            engine.update(batch, on_gradients=lambda _: 1 / 0)
        engine.update(batch)
    plain_loop(expected, make_sgd(expected), make_loader())
    assert_same_weights(model, expected)
