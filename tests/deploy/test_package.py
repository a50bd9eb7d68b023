"""`.pt2` packages. The first test of each form compiles it; the cache serves all later ones."""

import errno
import json
import logging
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from inputs import dptrain_command, mixed_systems, train, weights, whole_input, write_labelled
from models import awkward_batches, model_section, random_model, random_structure
from paths import STORED

import dptrain
from dptrain.compile import aot, package_trace
from dptrain.compile.errors import CompileError
from dptrain.compile.internals import building
from dptrain.compile.internals.ahead import LoadedProgram, refuse_guards
from dptrain.compile.native import standalone
from dptrain.compile.trace import trace_function
from dptrain.data.find import find_systems
from dptrain.data.system import Needs
from dptrain.deploy import workload
from dptrain.deploy.memory import saved_per_atom
from dptrain.deploy.predictor import Predictor
from dptrain.deploy.table_size import choose_table
from dptrain.errors import UserError
from dptrain.formats import deepmd
from dptrain.formats.dp.model import write_dp
from dptrain.formats.pt2 import read_manifest
from dptrain.formats.stored import StoredModel
from dptrain.graph.build import build_batch
from dptrain.graph.graph import TableSize
from dptrain.graph.neighbor_list import find_neighbors
from dptrain.graph.neighbor_stats import NeighborStats
from dptrain.model.forces import differentiate

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("package"), pytest.mark.usefixtures("scratch")]

SMALL = "se_e2_a_one_side"
EVERYTHING = {"atom_virial": True, "descriptor": True}
ALL = pytest.mark.skipif(not os.environ.get("DPTRAIN_TEST_ALL"), reason="compiles for a minute or more")
CHARGED = {"add_chg_spin_ebd": True, "default_chg_spin": [1, 2]}
MANIFEST = "model/dptrain/dptrain.json"
CELL = random_structure(20, periodic=True)


def frozen(model, path="model.dp", shortest=None):
    write_dp(Path(path), StoredModel(model, NeighborStats(shortest=shortest), "a test", 5))
    return path


def on_cell(model):
    return model.predict(CELL.coord, CELL.atype, CELL.box, **EVERYTHING)


def assert_same(actual, expected, tolerance=1e-8):
    """By default, the tolerance is that of a table."""
    for name, value in vars(expected).items():
        atol = tolerance * max(1, np.abs(value).max())
        np.testing.assert_allclose(getattr(actual, name), value, rtol=0, atol=atol, err_msg=name)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    dptrain_command("convert", frozen(random_model(SMALL), folder / "model.dp"), folder / "model.pt2")
    return folder


@pytest.fixture
def package(built, scratch):
    shutil.copytree(built, scratch, dirs_exist_ok=True)
    return Path("model.pt2")


@pytest.fixture
def logged(caplog, monkeypatch):
    """Catches what opening a package logs. After a command has run, it would not reach `caplog`."""
    monkeypatch.setattr(logging.getLogger("dptrain.deploy.package"), "handlers", [caplog.handler])
    return caplog


def edit(path, change):
    """Rewrite a package, with `change` applied to its manifest."""
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    change(manifest := json.loads(files[MANIFEST]))
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (files | {MANIFEST: json.dumps(manifest)}).items():
            archive.writestr(name, content)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (SMALL, {}),
        pytest.param("dpa1_attention", {"fitting": {"numb_fparam": 2, "default_fparam": [1, 2]}}, marks=ALL),
        pytest.param("dpa2", {"truncate_neighbors": True}, marks=ALL),
        pytest.param("dpa3_dynamic", {"activation": "silut:0.4", "descriptor": CHARGED}, marks=ALL),
        pytest.param("dpa4c_plain", {"activation": "silu", "descriptor": CHARGED}, marks=ALL),
        pytest.param("dpa4_foci", {"activation": "silu", "descriptor": CHARGED}, marks=ALL),
    ],
)
def test_package_frozen_model_and_checkpoint_agree_at_every_size(name, options):
    config = whole_input(mixed_systems("data"), model_section(name, **options), numb_steps=2)
    train(config, "--init-frz-model", frozen(random_model(name, **options), "start.dp"))
    for target in ("model.dp", "model.pt2"):
        dptrain_command("freeze", "-o", target)
    checkpoint, portable, compiled = map(dptrain.load, ("model.ckpt.pt", "model.dp", "model.pt2"))
    assert (compiled.config, compiled.rcut) == (portable.config, portable.rcut)

    before = torch.get_num_threads()
    for structures in [*awkward_batches(), [random_structure(1100, periodic=True, spacing=2.3)]]:
        expected = list(checkpoint.evaluate(structures, **EVERYTHING))
        for model, threads in (portable, before), (compiled, 1), (compiled, 3):
            torch.set_num_threads(threads)
            try:
                actual = list(model.evaluate(structures, **EVERYTHING))
            finally:
                torch.set_num_threads(before)
            for pair in zip(actual, expected, strict=True):
                assert_same(*pair)
    assert np.abs(expected[0].force).max() > 1e-3


def test_every_output_comes_from_the_compiled_code(package):
    with torch.inference_mode():
        model = dptrain.load(package)
        model.model.forward = None
        assert_same(on_cell(model), on_cell(dptrain.load("model.dp")))


def test_freezing_a_model_that_differs_in_every_tensor_compiles_nothing(package):
    """Inductor writes constants of one element into the code if it may, such as the table's reach."""
    old = dptrain.load(package)
    model = random_model(SMALL)
    with torch.no_grad():
        for tensor in model.state_dict().values():
            tensor.mul_(0.6).add_(0.01)
    assert "Compiling" not in dptrain_command("convert", frozen(model, "new.dp", shortest=1.2), package)
    new = dptrain.load(package)
    before, after = (package_trace.constants_of(each.model, each.package.table) for each in (old, new))
    assert [name for name in before if torch.equal(before[name], after[name])] == ["model.counted"]

    # The table is wrong below its reach, so these pairs show on which side the program takes it to end.
    cluster = random_structure(8, periodic=False).coord + 1.5
    for distance in (1.5, 1.03, 1.01, old.package.table.reach + 0.01, 0.3):
        coord = np.vstack([[[0, 0, 0], [distance, 0, 0]], cluster])
        outputs = [each.predict(coord, np.arange(10) % 3, **EVERYTHING) for each in (new, Predictor(model))]
        assert_same(*outputs, tolerance=1e-8 if distance > 1.02 else 1e-12)
    assert np.abs(on_cell(old).force - on_cell(new).force).max() > 1e-3  # the open one keeps its own


def test_models_with_other_exclusions_do_not_share_a_program(monkeypatch):
    paths = []
    monkeypatch.setattr(aot, "_cached_program", lambda path, *_: paths.append(path) or {})
    for options in ({}, {}, {"pair_exclude_types": [[0, 1]]}, {"atom_exclude_types": [2]}):
        aot.build_program(random_model(SMALL, **options), None, standalone.this_cpu())
    assert paths[0] == paths[1] and len(set(paths)) == 3


def test_the_table_serves_within_its_reach_and_only_there(package, monkeypatch):
    """A table of too few points is a little wrong wherever it is used."""
    monkeypatch.setattr("dptrain.deploy.package.choose_table", lambda *_: TableSize(24, 0.1))
    dptrain_command("convert", "model.dp", package)
    models = [dptrain.load(path) for path in (package, "model.dp")]
    errors = []
    for distance in (0.11, 0.09):
        coord = [[0, 0, 0], [distance, 0, 0], [0, 1.2, 0]]
        coarse, exact = (model.predict(coord, [0, 1, 2]).force for model in models)
        errors.append(np.abs(coarse - exact).max() / np.abs(exact).max())
    assert errors[1] < 1e-11 and errors[0] > 1e-7


def test_a_package_runs_with_no_compiler_and_no_cache(package):
    code = (
        "import dptrain, numpy; model = dptrain.load('model.pt2'); "
        "numpy.save('force', model.predict([[0, 0, 0], [1, 0, 0]], [0, 1]).force)"
    )
    bare = os.environ | {"PATH": "", "CXX": "none", "TORCHINDUCTOR_CACHE_DIR": str(Path("cache").absolute())}
    done = subprocess.run([sys.executable, "-c", code], env=bare, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    expected = dptrain.load("model.dp").predict([[0, 0, 0], [1, 0, 0]], [0, 1]).force
    np.testing.assert_allclose(np.load("force.npy"), expected, atol=1e-8)
    assert not list(Path("cache").rglob("*.so"))


def test_every_command_takes_a_package(package):
    system = write_labelled("data", 8, 3, periodic=True)
    assert "se_e2_a" in dptrain_command("show", package)
    for name in ("model.pt2", "model.dp"):
        dptrain_command("test", "-m", name, "-s", system, "-d", name)
    np.testing.assert_allclose(np.loadtxt("model.pt2.f.out"), np.loadtxt("model.dp.f.out"), atol=1e-8)
    dptrain_command("convert", package, "back.dp")
    torch.testing.assert_close(weights("back.dp"), weights("model.dp"), rtol=0, atol=0)
    train(whole_input([system], model_section(SMALL), numb_steps=0), "--init-frz-model", package)
    torch.testing.assert_close(weights(), weights("model.dp"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("program", "dptrain 0.0.1", "was built for dptrain 0.0.1"),
        ("torch_version", "2.1.0", "was built for torch 2.1.0, and this is torch 2"),
        ("system", "Linux on s390x", "was built for Linux on s390x"),
        ("device", "cuda 1.0", "was built for the device cuda 1.0"),
        ("cpu", "x86-64-v9", "was built for a CPU of the level x86-64-v9"),
    ],
)
def test_a_package_that_does_not_fit_is_built_again(package, key, value, message, logged, monkeypatch):
    edit(package, lambda manifest: manifest["machine"].update({key: value}))
    loaded = []
    monkeypatch.setattr(
        aot, "LoadedProgram", lambda path, *rest: loaded.append(path) or LoadedProgram(path, *rest)
    )
    model = dptrain.load(package)
    assert f"model.pt2 {message}" in logged.text
    assert [path.name for path in loaded] == ["program.pt2"]
    assert model.package.table is not None
    assert_same(on_cell(model), on_cell(dptrain.load("model.dp")))


def test_a_package_that_does_not_fit_runs_eagerly_without_a_compiler(package, logged, monkeypatch):
    edit(package, lambda manifest: manifest["machine"].update(torch_version="2.1.0"))
    monkeypatch.setattr(aot, "load_entry", lambda *_: None)
    monkeypatch.setattr(building, "has_cpp_compiler", lambda: False)
    model = dptrain.load(package)
    assert model.package is None
    assert "runs uncompiled: no C++ compiler was found" in logged.text
    assert_same(on_cell(model), on_cell(dptrain.load("model.dp")), tolerance=1e-12)


def test_a_package_of_0_2_0_predicts_from_its_model_and_can_be_frozen_again():
    """dptrain 0.2.0 froze it from the `.dp` beside `expected.json`.

    Its C++ sources and libraries, 4 MB of machine code for one CPU, were then taken out of the archive.
    """
    shutil.copy(STORED / "package-0.2.0.pt2", "old.pt2")
    expected = json.loads((STORED / "format-3" / SMALL / "expected.json").read_text())
    system = write_labelled("data", 4, 1, periodic=True)
    output = dptrain_command("predict", "-m", "old.pt2", "-s", system, "-o", "out")
    assert "old.pt2 was built by an earlier dptrain, so its code is built again" in output
    dptrain_command("freeze", "-c", "old.pt2", "-o", "new.pt2")
    assert [read_manifest(Path(name))["format"] for name in ("old.pt2", "new.pt2")] == [1, 2]

    for model in (dptrain.load("old.pt2"), dptrain.load("new.pt2")):
        assert model.package.table is None
        out = model.predict(expected["coord"], expected["atype"], expected["box"])
        np.testing.assert_allclose(out.force, expected["force"], rtol=1e-9, atol=1e-12)
        assert out.energy == pytest.approx(expected["energy"], rel=1e-12)


def test_compile_runs_the_cached_program_of_a_package_without_a_compiler(package, monkeypatch):
    dptrain_command("freeze", "-c", "model.dp", "-o", "exact.pt2", "--no-tabulate")
    monkeypatch.setattr(building, "has_cpp_compiler", lambda: False)
    other_weights = random_model(SMALL)
    with torch.no_grad():
        for tensor in other_weights.state_dict().values():
            tensor *= 1.1
    model = dptrain.load(frozen(other_weights, "other.dp"), compile=True)
    model.model.forward = None  # so that nothing can come from eager mode
    assert_same(on_cell(model), on_cell(Predictor(other_weights)), tolerance=1e-12)

    system = write_labelled("data", 4, 2, periodic=True)
    for name, flags in {"eager": [], "compiled": ["--compile"]}.items():
        dptrain_command("predict", "-m", "other.dp", "-s", system, "-o", name, "-a", "--descriptor", *flags)
    for array in ("force", "atom_virial", "descriptor"):
        expected = np.load(f"eager/set.000/{array}.npy")
        np.testing.assert_allclose(np.load(f"compiled/set.000/{array}.npy"), expected, atol=1e-10)


def test_a_package_from_a_newer_dptrain_is_refused(package):
    edit(package, lambda manifest: manifest.update(format=99))
    assert "from a newer dptrain" in dptrain_command("show", package, status=1)


@pytest.mark.parametrize("takes_short_way", [lambda n: n < 5000, lambda n: n % 2 == 0, lambda n: n > 3])
def test_code_that_holds_only_for_some_sizes_is_refused(takes_short_way):
    inputs = [torch.ones(10)]
    varying = [(0,)]
    graph = trace_function(lambda x: (x + 1 if takes_short_way(x.shape[0]) else x - 1,), inputs, varying)
    with pytest.raises(CompileError, match="holds only if"):
        refuse_guards(graph, inputs, varying)


def test_wrong_code_is_neither_written_nor_run(package, monkeypatch, logged):
    run = LoadedProgram.__call__
    before = package.read_bytes()

    def slightly_wrong(self, inputs):
        energy, force, *rest = run(self, inputs)
        return energy, force * (1 + 1e-6), *rest

    monkeypatch.setattr(LoadedProgram, "__call__", slightly_wrong)
    assert "was not written: it disagrees" in dptrain_command("convert", "model.dp", package, status=1)
    assert package.read_bytes() == before and len(list(Path().iterdir())) == 2
    assert dptrain.load(package).package is None
    assert "runs uncompiled: it disagrees" in logged.text
    with pytest.raises(UserError, match=r"model\.dp cannot be compiled: it disagrees"):
        dptrain.load("model.dp", compile=True)


def test_a_damaged_or_renamed_package_is_not_run(package):
    content = bytearray(package.read_bytes())
    Path("short.pt2").write_bytes(content[:-1000])
    Path("renamed.dp").write_bytes(content)
    content[len(content) // 2] ^= 1
    Path("flipped.pt2").write_bytes(content)
    for name, message in ("short.pt2", "cut short"), ("flipped.pt2", "checksum"), ("renamed.dp", "suffixes"):
        with pytest.raises(UserError, match=f"{name} .*{message}"):
            dptrain.load(name)
    assert dptrain.load(Path("model.dp").rename("plain.pt2")).package is None  # data is known by its content


def test_other_archives_with_the_suffix_go_to_deepmd_kit(monkeypatch):
    with zipfile.ZipFile("theirs.pt2", "w") as archive:
        archive.writestr("model/extra/model.json", "{}")
    model = random_model(SMALL)
    monkeypatch.setattr(deepmd, "convert", lambda source, target, name: frozen(model, target))
    assert_same(on_cell(dptrain.load("theirs.pt2")), on_cell(Predictor(model)))


def test_freezing_without_a_compiler_says_so(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(building, "has_cpp_compiler", lambda: False)
    assert "install g++" in dptrain_command("convert", frozen(random_model(SMALL)), "model.pt2", status=1)
    assert [path.name for path in Path().iterdir()] == ["model.dp"]


def test_a_package_in_the_cache_is_frozen_without_a_compiler(package):
    command = [sys.executable, "-m", "dptrain", "convert", "model.dp", "Jane's é.pt2"]
    Path("a 'temporary' é").mkdir()
    bare = os.environ | {"CXX": "none", "TMPDIR": str(Path("a 'temporary' é").absolute())}
    done = subprocess.run(command, env=bare, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert_same(on_cell(dptrain.load("Jane's é.pt2")), on_cell(dptrain.load("model.dp")))


def test_a_full_temporary_folder_is_named(package, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("dptrain.formats.pt2.write_dp", fail)
    output = dptrain_command("convert", "model.dp", "new.pt2", status=1)
    assert "new.pt2 was not written: there is no room for its temporary files" in output
    assert not Path("new.pt2").exists()


def test_a_kill_while_freezing_would_leave_nothing_beside_the_target(package, monkeypatch):
    def write(*arguments):
        aot.write_package(*arguments)
        seen.extend(path.name for path in Path().iterdir())

    seen = []
    Path(".partial-0123abcd-new.pt2").write_text("left by a kill")
    monkeypatch.setattr("dptrain.deploy.package.write_package", write)
    dptrain_command("convert", "model.dp", "new.pt2")
    assert sorted(seen) == ["model.dp", "model.pt2"]


@pytest.mark.parametrize("name", ["se_e2_a", "dpa1_plain", "dpa2", "dpa4c_modes"])
def test_the_chosen_table_is_right_on_structures_that_it_was_not_measured_on(name):
    model = random_model(name).requires_grad_(False)
    table = choose_table(model, 1.0, Path("model.dp"))
    batch = build_batch([random_structure(60, periodic=True, spacing=1.7)], model.graph_spec)
    assert table.reach < batch.shortest < 1.3

    def error(size):
        graphs = batch.graph, batch.graph.with_table(*size)
        exact, tabulated = (differentiate(model, graph, training=False).force for graph in graphs)
        return (exact - tabulated).abs().max() / exact.abs().max()

    assert error(table) < 1e-8 < error(TableSize(16, table.reach / 10))


@pytest.mark.parametrize(
    ("name", "activation", "target", "message"),
    [
        (SMALL, "relu", "model.pt2", "not smooth enough"),
        ("dpa3", "silu", "model.pt2", "no embedding that a table can replace"),
        (SMALL, "tanh", "out.dp", "ends in .pt2"),
    ],
)
def test_a_table_that_cannot_be_had_is_refused(name, activation, target, message):
    source = frozen(random_model(name, activation=activation))
    assert message in dptrain_command("freeze", "-c", source, "-o", target, "--tabulate", status=1)


def test_options_for_a_package_are_refused_where_they_mean_nothing():
    source = frozen(random_model(SMALL))
    for arguments, message in [
        (
            ["freeze", "-c", source, "-o", "out.dp", "--cpu", "x86-64-v2"],
            "--cpu needs an output that ends in",
        ),
        (["freeze", "-c", source, "-o", "out.pt2", "--cpu", "pentium"], 'and not "pentium"'),
    ]:
        assert message in dptrain_command(*arguments, status=1)
    assert "--step is for a .pth" in dptrain_command("compress", "-o", "out.pt2", "-s", "0.1", status=2)


def test_the_commands_of_dp_gen_write_packages(package):
    dptrain_command("--pt-expt", "freeze", "-c", "model.dp", "--lower-kind", "nlist")
    dptrain_command("--pt-expt", "compress")
    assert read_manifest(Path("frozen_model_compressed.pt2"))["table"] is not None


@ALL
def test_a_net_that_is_not_smooth_gets_the_exact_form_by_default():
    source = frozen(random_model(SMALL, activation="relu"))
    assert "The package has the exact form alone" in dptrain_command("convert", source, "model.pt2")
    assert_same(on_cell(dptrain.load("model.pt2")), on_cell(dptrain.load(source)), tolerance=1e-12)


@ALL
@pytest.mark.skipif(not standalone.runs_here("x86-64-v3"), reason="needs a CPU with AVX2")
def test_a_float32_package_for_an_older_cpu_has_no_avx_512():
    source = frozen(random_model("dpa1_plain", precision="float32"), shortest=1.0)
    dptrain_command("freeze", "-c", source, "-o", "model.pt2", "--cpu", "x86-64-v3")
    assert_same(on_cell(dptrain.load("model.pt2")), on_cell(dptrain.load(source)), tolerance=1e-4)
    with zipfile.ZipFile("model.pt2") as archive:
        library = archive.extract(next(name for name in archive.namelist() if name.endswith(".so")))
    code = subprocess.check_output(["objdump", "--disassemble", library], text=True)
    assert "%ymm" in code and "%zmm" not in code


def test_very_many_frames_run_compiled_and_tabulated_or_else_eagerly(package, monkeypatch, tmp_path_factory):
    monkeypatch.setattr(building, "has_cpp_compiler", lambda: False)
    write_labelled("data", 20, 8, periodic=True)
    opened = dptrain.load("model.dp")
    exact = on_cell(opened)
    systems = find_systems(["data"], Needs.of(opened.config))
    first = systems[0].frames([0])[0].structure
    of_frame = 20 * saved_per_atom(opened.model, first, find_neighbors(first, opened.rcut))
    monkeypatch.setattr(workload, "_ATOMS_FOR_TABLE", 10)
    monkeypatch.setattr(workload, "_BYTES_FOR_COMPILING", 7.5 * of_frame)

    def prepared(**options):
        model = dptrain.load("model.dp")
        workload.prepare_for(model, Path("model.dp"), systems, **{"compiled": False} | options)
        assert_same(on_cell(model), exact)
        return model.package

    assert prepared(limit=7) is None
    assert prepared().table is not None
    assert prepared(limit=2, n_models=4).table is not None
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("empty")))
    assert prepared() is None
    with pytest.raises(UserError, match="cannot be compiled: no C"):
        prepared(compiled=True)

    uncompiled = Predictor(random_model(SMALL))  # as a package is that does not fit this machine
    workload.prepare_for(uncompiled, package, systems, compiled=True)
    assert_same(on_cell(uncompiled), exact, tolerance=0)


def test_nothing_imports_dynamo_before_the_cache_is_placed():
    """Dynamo's import would put the cache in /tmp, where `freeze` and `compile=True` would not share it."""
    code = (
        "import sys, dptrain.deploy.bias, dptrain.deploy.workload; sys.exit('torch._dynamo' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
