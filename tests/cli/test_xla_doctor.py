"""`abreast doctor --train` on XLA's CPU device."""

import contextlib
import io

import pytest
import torch

import abreast
from abreast.cli import main
from abreast.errors import SetupError
from tests.cli.test_doctor_train import column, table
from tests.reference import loss_of, make_loader, make_model, make_sgd
from tests.strategies import on_xla
from tests.support.backends import require

pytestmark = pytest.mark.backend


def doctor_and_then_spmd(folder):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        code = main(["doctor", "--train", "--devices", "xla"])
    model = make_model(dtype=torch.float32)
    with pytest.raises(SetupError) as refusal:
        abreast.Trainer(model, make_sgd(model), loss_of, strategy="xla-spmd").fit(make_loader(dtype=torch.float32))
    return code, printed.getvalue(), str(refusal.value)


def test_one_core_passes_and_a_later_switch_to_spmd_is_refused(tmp_path):
    require("xla")
    code, printed, refusal = on_xla.in_new_interpreter(doctor_and_then_spmd, tmp_path, cores=1)
    rows = table(printed)
    assert (code, column(rows, "strategy"), column(rows, "result")) == (0, {"xla"}, {"ok"})
    assert "xla, with PJRT_DEVICE=CPU" in printed
    assert "cannot switch to 'xla-spmd'" in refusal
