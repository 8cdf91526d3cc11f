import pytest

from abreast.callbacks import Checkpoint
from abreast.errors import AbreastWarning, CheckpointError
from tests.checkpoint.helpers import fill, listing, saved_steps
from tests.checkpoint.runs import At, trainer_for
from tests.reference import assert_same_weights, make_loader, make_model, make_sgd, plain_loop

pytestmark = pytest.mark.filterwarnings("ignore:.*JSONLinesLogger", "ignore:The checkpoint of step 8")


def trained(epochs):
    model = make_model()
    plain_loop(model, make_sgd(model), make_loader(), epochs)
    return model


def test_training_goes_on_past_a_full_disk_with_a_warning_and_saves_again_when_there_is_room(small_disk):
    trainer_for(small_disk, Checkpoint(keep=1, best=False)).fit(make_loader(), epochs=1)

    def make_room(run):  # the save of step 8 has waited for that of step 6
        assert saved_steps(small_disk) == [5]
        (small_disk / "ballast").unlink()

    callbacks = At(6, lambda _: fill(small_disk)), At(9, make_room), Checkpoint(every=2, keep=1, best=False)
    with pytest.warns(AbreastWarning, match=r"step 6 could not be written.*No space left.*whole one is step-00000005"):
        trainer_for(small_disk, *callbacks).fit(make_loader(), epochs=2, resume=True)
    assert listing(small_disk) == ["step-00000010"]


@pytest.mark.parametrize("devices", [1, 2])
def test_a_last_save_that_fails_is_an_error_and_loses_neither_the_weights_nor_the_checkpoint(small_disk, devices):
    trainer_for(small_disk, Checkpoint(keep=1, best=False)).fit(make_loader(), epochs=1)
    callbacks = At(6, lambda _: fill(small_disk)), Checkpoint(every=100, keep=1, best=False)
    trainer = trainer_for(small_disk, *callbacks, devices=["cpu"] * devices)
    with pytest.raises(CheckpointError, match=r"step 10 could not be written.*No space left"):
        trainer.fit(make_loader(), epochs=2, resume=True)
    assert_same_weights(trainer.model, trained(2))
    assert listing(small_disk) == ["step-00000005"]

    (small_disk / "ballast").unlink()
    (resumed := trainer_for(small_disk)).fit(make_loader(), epochs=3, resume=True)
    assert_same_weights(resumed.model, trained(3))
