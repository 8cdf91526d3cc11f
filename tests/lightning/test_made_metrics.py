"""Metrics that are made after the start, as a MetricTracker's copies are, when a run goes on."""

import importlib

import pytest
import torch

import abreast
from abreast.callbacks import Checkpoint
from abreast.errors import AbreastWarning
from tests.lightning.test_equality import assert_same_run

pytestmark = [pytest.mark.backend, pytest.mark.usefixtures("no_warnings")]


@pytest.fixture
def made(modules):
    return importlib.import_module("tests.lightning.metric_modules")


def go_on(modules, kind, run_dir, **options):
    """Ends a run in its second epoch, and finishes it by a resume or, with no `run_dir`, by a second call."""
    data, trainer = (modules.loader(16), modules.loader(8, seed=1)), None
    options |= {"run_dir": run_dir, "callbacks": [Checkpoint(best=False)]} if run_dir else {}
    for total in ({"steps": 3}, {"epochs": 3}):
        if run_dir or trainer is None:
            trainer = abreast.from_lightning(module := kind(), progress=False, timeout=300, **options)
        history = trainer.fit(*data, resume=bool(run_dir), **total)
    return module, history[-1:]


@pytest.mark.parametrize("resumes, devices", [(True, 1), (False, 1), (False, 2)])
def test_trackers_and_the_metrics_of_hooks_equal_an_unbroken_run(modules, made, tmp_path, resumes, devices):
    theirs = modules.lightning_trainer(expected := made.Tracked(), max_epochs=3)
    theirs.fit(expected, modules.loader(16), modules.loader(8, seed=1))
    found = go_on(modules, made.Tracked, tmp_path if resumes else None, devices=devices)
    assert_same_run(found, (expected, theirs.rows[-1:]))
    torch.testing.assert_close(found[0].losses.compute_all(), expected.losses.compute_all(), rtol=0, atol=1e-9)


@pytest.mark.parametrize("resumes, words", [(True, "without the metric self.each.0"), (False, "self.each.2 when")])
def test_metrics_that_a_hook_appends_are_announced(modules, made, tmp_path, resumes, words):
    with pytest.warns(AbreastWarning, match=words):
        go_on(modules, made.Appending, tmp_path if resumes else None)


@pytest.mark.parametrize("resumes, devices", [(True, 1), (False, 2)])
def test_so_is_a_meter_that_a_later_hook_makes(modules, made, tmp_path, resumes, devices):
    with pytest.warns(AbreastWarning, match="without the object self.meter"):
        go_on(modules, made.LateMeter, tmp_path if resumes else None, devices=devices)


def test_but_not_one_that_is_made_for_each_use(modules, made, tmp_path):
    theirs = modules.lightning_trainer(expected := made.FreshMeter(), max_epochs=3)
    theirs.fit(expected, modules.loader(16), modules.loader(8, seed=1))
    assert_same_run(go_on(modules, made.FreshMeter, tmp_path), (expected, theirs.rows[-1:]))


@pytest.mark.parametrize("resumes, devices", [(True, 1), (False, 1), (False, 2)])
def test_meters_from_setup_and_in_a_dict_equal_an_unbroken_run(modules, made, tmp_path, resumes, devices):
    theirs = modules.lightning_trainer(expected := made.MadeEarly(), max_epochs=3)
    theirs.fit(expected, modules.loader(16), modules.loader(8, seed=1))
    found = go_on(modules, made.MadeEarly, tmp_path if resumes else None, devices=devices)
    assert_same_run(found, (expected, theirs.rows[-1:]))


@pytest.mark.parametrize("kind", ["Slotted", "Grouped"])
def test_a_meter_that_cannot_be_followed_is_named_if_the_batch_is_cut(modules, made, kind):
    def fit(**options):
        abreast.from_lightning(made.Holding(kind), progress=False, **options).fit(modules.loader(16))

    fit()
    with pytest.warns(AbreastWarning, match="self.meter keeps changing numbers"):
        fit(micro_batch_size=4)


def test_an_increment_in_a_step_is_exact_unless_the_batch_is_cut(modules, made):
    data, module, expected = modules.loader(16), made.TrackedInStep(), made.TrackedInStep()
    modules.lightning_trainer(expected, max_epochs=1).fit(expected, data)
    abreast.from_lightning(module, progress=False).fit(data)
    torch.testing.assert_close(module.losses.compute_all(), expected.losses.compute_all(), rtol=0, atol=1e-9)
    with pytest.warns(AbreastWarning, match="step makes a metric in self.losses"):
        abreast.from_lightning(made.TrackedInStep(), micro_batch_size=4, progress=False).fit(data)


def test_the_remedy_for_a_cut_validation_batch_names_validation(modules):
    module = modules.Plain()
    module.validation_step = lambda batch: module.log("root", module.loss(batch).sqrt())
    with pytest.warns(AbreastWarning, match="the largest batch, validation's included"):
        abreast.from_lightning(module, micro_batch_size=8, progress=False).fit(
            modules.loader(8), modules.loader(16, 16)
        )
