"""sync_batchnorm and gathers see one round of pieces: the warnings of that, and remedies that lead into no other."""

import contextlib
import warnings

import pytest
import torch
from torch import nn

import abreast
from abreast.errors import AbreastWarning
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd, plain_loop
from tests.strategies.together import Together
from tests.update.test_watch_state import assert_one, assert_one_on_rank_0, said_by

together = Together(devices=2)


def synced(*layers):
    return abreast.sync_batchnorm(make_model(nn.BatchNorm1d(8), *layers))


def gathering(model, batch):
    return abreast.world().all_gather(model(batch[0])).std()


def test_sync_batchnorm_in_several_rounds_gets_a_warning_on_one_process():
    assert_one(said_by(model=synced()), "sync_batchnorm", "several rounds", "plain BatchNorm")


@pytest.mark.backend
def test_so_it_does_in_a_model_that_is_compiled_as_one_graph():
    assert_one(said_by(model=synced(), compile={"backend": "eager", "fullgraph": True}), "sync_batchnorm")


@pytest.mark.parametrize("size", [None, 8])
def test_in_one_round_it_equals_the_plain_loop_with_no_warning(size):
    model, expected = synced(), make_model(nn.BatchNorm1d(8))
    plain_loop(expected, make_sgd(expected), make_loader(32))
    assert said_by(model=model, micro_batch_size=size) == []
    assert_same_weights(model, expected)


def test_so_it_does_in_several_if_only_the_function_of_a_batch_loss_runs_it():
    def step(model, batch):
        return abreast.BatchLoss(lambda *whole: loss_of(model, whole), *batch)

    model, expected = synced(), make_model(nn.BatchNorm1d(8))
    plain_loop(expected, make_sgd(expected), make_loader(32))
    assert said_by(step, model) == []
    assert_same_weights(model, expected)


def said_in_evaluation(model, step, size):
    engine = abreast.Engine(model, eval_step=step, micro_batch_size=size)
    engine.world.member.warned.clear()
    with warnings.catch_warnings(record=True) as caught, contextlib.closing(engine):
        warnings.simplefilter("always", AbreastWarning)
        engine.evaluate(make_loader(16))
    return [str(each.message) for each in caught]


def test_evaluation_in_several_rounds_gets_a_warning_only_if_it_uses_the_other_pieces():
    assert_one(said_in_evaluation(make_model(), gathering, 4), "gathers", "several rounds")
    assert said_in_evaluation(make_model(), gathering, 8) == []
    no_running_statistics = abreast.sync_batchnorm(make_model(nn.BatchNorm1d(8, track_running_stats=False)))
    assert_one(said_in_evaluation(no_running_statistics, loss_of, 4), "sync_batchnorm")
    assert said_in_evaluation(synced(), loss_of, 4) == []


@together
def test_the_warning_names_sync_batchnorm_on_several_processes_too(folder):
    assert said_by(model=synced(), micro_batch_size=4) == []
    assert_one_on_rank_0(said_by(model=synced(), micro_batch_size=2), "sync_batchnorm", "several rounds")


@together
def test_sync_batchnorm_is_offered_only_where_nothing_else_needs_a_micro_batch_size(folder):
    def noisy(model, batch):
        return loss_of(model, (batch[0] + torch.randn_like(batch[0]), batch[1]))

    def offers(step, *layers):
        return "sync_batchnorm" in "".join(said_by(step, make_model(nn.BatchNorm1d(8), *layers), micro_batch_size=None))

    assert (offers(loss_of), offers(loss_of, nn.Dropout()), offers(noisy)) == (abreast.world().is_main, False, False)


@together
def test_the_remedy_for_dropout_says_what_must_go_with_a_micro_batch_size(folder):
    said = said_by(model=synced(nn.Dropout()), micro_batch_size=None)
    assert_one_on_rank_0(said, "Set micro_batch_size", "use plain BatchNorm")
    said = said_by(gathering, make_model(nn.Dropout()), micro_batch_size=None)
    assert_one_on_rank_0(said, "Set micro_batch_size", "use abreast.BatchLoss")
