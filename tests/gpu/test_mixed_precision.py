"""Training with a part of the model in bfloat16, which `use_amp` asks for."""

import numpy as np
import pytest
import torch
from inputs import train, whole_input, write_labelled
from models import model_section, random_model, random_structure
from objectives import labelled, objective_of

from dptrain.compile.check import check_against_eager
from dptrain.compile.errors import CompileError

AMP = {"precision": "float32", "descriptor": {"use_amp": True}}


def on_gpu(name, **options):
    objective = objective_of(random_model(name, **AMP | options).cuda())
    inputs = labelled(objective, [random_structure(20, periodic=True)])
    inputs = inputs.with_tensors([tensor.cuda() for tensor in inputs.flatten()])
    return objective, inputs, objective.loss.factors(1.0).cuda()


@pytest.mark.parametrize("name", ["dpa4_preset", "dpa4c_plain"])
def test_the_gradient_is_rounded_and_validation_is_not(name):
    mixed, inputs, factors = on_gpu(name)
    exact, _, _ = on_gpu(name, descriptor={"use_amp": False})
    rounded, true = (
        torch.cat(list(each.differentiate(inputs, factors).gradients)) for each in (mixed, exact)
    )
    assert 1e-5 < (rounded - true).norm() / true.norm() < 5e-2
    torch.testing.assert_close(
        *(each.evaluate(inputs, factors).sums for each in (mixed, exact)), rtol=1e-5, atol=0
    )


def test_the_check_allows_for_bfloat16_and_still_notices_a_fault():
    objective, inputs, _ = on_gpu("dpa4_preset")

    class Faulty:
        def differentiate(self, inputs, factors):
            outputs = objective.differentiate(inputs, factors)
            return outputs._replace(gradients=[1.3 * gradient for gradient in outputs.gradients])

    check_against_eager(objective, objective, inputs)
    with pytest.raises(CompileError, match="the gradient of"):
        check_against_eager(Faulty(), objective, inputs)


def test_compiled_training_follows_the_run_in_float32(scratch):
    systems = [write_labelled(scratch / "data", 8, 6, periodic=True)]
    curves = []
    for use_amp in (True, False):
        model = model_section("dpa4_preset", precision="float32", descriptor={"use_amp": use_amp})
        keys = {"enable_compile": use_amp, "save_ckpt": f"{use_amp}.ckpt", "disp_file": f"{use_amp}.out"}
        folder = scratch / str(use_amp)
        folder.mkdir()
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            output = train(whole_input(systems, model, **keys))
            curves.append(np.loadtxt(keys["disp_file"]))
        assert "mixed precision is off" not in output and "which is slower" not in output
    np.testing.assert_allclose(*curves, rtol=0.05)
