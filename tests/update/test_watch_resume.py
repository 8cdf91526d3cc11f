"""What a step keeps for itself is lost in a resume, which gets a warning also where no batch is cut."""

import types
import warnings

import pytest
import torch

import abreast
from abreast.errors import AbreastWarning
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd


def trained(make_step, *stops, folder=None, data=make_loader, **options):
    """Each stop is reached with new objects, as by a new process. Returns the last model, and all warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", AbreastWarning)
        for stop in stops:
            model, step = make_model(), make_step()
            model.calls = 0
            more = {key: make(step) for key, make in options.items()}
            trainer = abreast.Trainer(
                model, make_sgd(model), step, devices=1, seed=0, run_dir=folder, progress=False, **more
            )
            trainer.fit(data(), steps=stop, resume=stop != stops[0])
    return model, [str(each.message) for each in caught if each.category is AbreastWarning]


def own_generator(seeded=False):
    generator = torch.Generator().manual_seed(0)

    def step(model, batch):
        if seeded:
            generator.manual_seed(abreast.position().step)
        return model(torch.rand(4, 5, dtype=torch.float64, generator=generator)).square().mean()

    step.saver = types.SimpleNamespace(
        state_dict=lambda: {"state": generator.get_state()},
        load_state_dict=lambda saved: generator.set_state(saved["state"]),
    )
    return step


def sobol(keeps_its_place=True):
    points = torch.quasirandom.SobolEngine(5)

    def step(model, batch):
        if not keeps_its_place:
            points.reset().fast_forward(4 * abreast.position().step)
        return model(points.draw(4, dtype=torch.float64)).square().mean()

    return step


def baseline():
    mean = torch.zeros(())

    def step(model, batch):
        nonlocal mean
        mean = 0.9 * mean + 0.1 * batch[0].mean()
        return loss_of(model, (batch[0] - mean, batch[1]))

    return step


def counter(next_value=lambda calls: calls + 1):
    def step(model, batch):
        model.calls = next_value(model.calls)
        return loss_of(model, batch) * model.calls / 10

    return step


@pytest.mark.parametrize(
    ("make_step", "data", "name"),
    [
        (own_generator, lambda: None, "generator"),
        (sobol, lambda: None, "points.num_generated"),
        (baseline, make_loader, "mean"),
        (counter, make_loader, "model.calls"),
    ],
)
def test_what_a_resume_has_lost_is_named(make_step, data, name, tmp_path):
    whole, said = trained(make_step, 6, data=data)
    assert said == []
    resumed, (text,) = trained(make_step, 2, 6, folder=tmp_path, data=data)
    assert f"carries {name} from" in text and "stateful=" in text
    assert not torch.allclose(resumed[0].weight, whole[0].weight)


@pytest.mark.parametrize(
    ("make_step", "options"),
    [
        (lambda: own_generator(seeded=True), {}),
        (lambda: sobol(keeps_its_place=False), {}),
        (own_generator, {"stateful": lambda step: {"generator": step.saver}}),
        (lambda: counter(lambda _: abreast.position().step + 1), {}),
    ],
)
def test_the_remedies_resume_exactly_with_no_warning(make_step, options, tmp_path):
    resumed, said = trained(make_step, 2, 6, folder=tmp_path, **options)
    assert said == []
    assert_same_weights(resumed, trained(make_step, 6, **options)[0])
