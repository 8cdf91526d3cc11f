import pytest

from tests.verify.gallery import GALLERY


@pytest.mark.parametrize(("name", "right"), [("vae", True), ("vae", False), ("convnet", False)])
def test_verify_on_two_ranks(pair, name, right):
    job = GALLERY[name].build(right)
    verdict = job.trainer().verify(job.data, devices=pair)
    assert (bool(verdict), verdict.causes) == (right, () if right else GALLERY[name].causes), verdict
    assert all(parameter.is_cpu for parameter in job.model.parameters())
