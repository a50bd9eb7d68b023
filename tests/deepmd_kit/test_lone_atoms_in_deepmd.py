"""DeePMD-kit gives lone atoms the energies of `atom_ener` too. These tests run where `dp` is on the PATH."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from inputs import dptrain_command, train, whole_input
from models import TYPE_MAP, model_section
from systems import write_system

from dptrain.formats import deepmd

pytestmark = pytest.mark.skipif(shutil.which("dp") is None, reason="needs DeePMD-kit's dp")


@pytest.mark.parametrize(("name", "file"), [("se_e2_a", "model.pth"), ("dpa1_attention", "model.dp")])
def test_a_frozen_model_gives_a_lone_atom_its_energy(systems, name, file):
    model = model_section(name, fitting={"atom_ener": [-3.25, None, -1.5]})
    train(whole_input(systems, model, numb_steps=4))
    dptrain_command("freeze", "-o", file)
    coord = np.zeros((1, 1, 3))
    atom = write_system("atom", atype=[2], coord=coord, box=20 * np.eye(3), type_map=TYPE_MAP, energy=[0.0])
    deepmd.test(Path(file), atom, detail=Path("out"))
    assert np.loadtxt("out.e.out")[1] == pytest.approx(-1.5, abs=1e-10)
