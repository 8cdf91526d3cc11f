import torch

from abreast.checkpoint.staging import StagingBuffer


def test_tied_tensors_are_copied_once_into_memory_that_is_used_again():
    stage, weight = StagingBuffer(), torch.arange(1000.0)
    stage.reserve({"a": weight, "half": weight[:500]})
    first = stage.copy({"a": weight, "b": weight.detach(), "half": weight[:500]})
    assert (
        torch.equal(first["half"], weight[:500])
        and first["a"] is first["b"]
        and first["a"].untyped_storage().nbytes() < 1.2 * 1500 * 4
    )
    assert stage.copy({"a": weight})["a"].data_ptr() == first["a"].data_ptr()
    assert torch.equal(stage.copy({"grown": weight.repeat(9)})["grown"], weight.repeat(9))
