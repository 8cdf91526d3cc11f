import pytest

from tests.verify.gallery import GALLERY

pytestmark = pytest.mark.backend

# The layer at which a case starts to differ, and by cause some words of the remedy.
LAYERS = {"dropout": "1", "convnet": "1", "whitening": "1", "class_weights": "0", "ranking": "0"}
REMEDIES = {
    "dropout": "Set micro_batch_size to a number",
    "batchnorm": "abreast.sync_batchnorm(model). That was tried",
    "layer": "Layer '1' mixes samples",
    "private generator": "global generators",
    "weight": "Output(loss, weight=...)",
    "padding": "Mask the padding",
    "sum": "not a mean",
    "loss": "Return abreast.BatchLoss",
    "process": "several rounds",
    "buffer": "Return abreast.BatchLoss",
    "resume": "persistent buffer",
    "state": "position().offset",
    "hook": "clip=",
}


def verdict_on(name, right):
    job = GALLERY[name].build(right)
    return job.trainer().verify(job.data)


@pytest.mark.parametrize("name", GALLERY)
def test_the_right_form_passes(name):
    verdict = verdict_on(name, right=True)
    assert (bool(verdict), verdict.agree, verdict.equals_plain, verdict.causes) == (True, True, True, ()), verdict
    assert verdict.difference < 1e-7 and "own precision" not in str(verdict)


@pytest.mark.parametrize("name", GALLERY)
def test_the_planted_fault_is_the_only_cause(name):
    verdict, (cause,) = verdict_on(name, right=False), GALLERY[name].causes
    report = " ".join(str(verdict).split())
    assert (bool(verdict), verdict.cause, verdict.causes) == (False, cause, (cause,)), verdict
    assert REMEDIES[cause] in report and verdict.layer == LAYERS.get(name, verdict.layer)
    assert ("et micro_batch_size" in report) == (cause in ("dropout", "batchnorm"))
    if cause not in ("private generator", "state"):
        assert verdict.equals_plain == (cause in ("dropout", "resume"))
