"""A small part of tests/gpu, and of scripts/gpu_check, on the mock GPU. docs/gpu.md says how to run all."""

import json
import runpy
import subprocess
import sys

import pytest
from inputs import parse_input
from mockgpu.run import DEFAULT_ENVIRONMENT
from paths import ROOT, TESTS

GPU_CHECK = ROOT / "scripts/gpu_check"

needs_cuda_build = pytest.mark.skipif(
    not DEFAULT_ENVIRONMENT.exists(), reason="needs a torch for CUDA, which `scripts/setup deepmd` installs"
)


def on_mock(*arguments, status=0):
    command = [sys.executable, TESTS / "mockgpu/run.py", *arguments]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == status, result.stdout
    return result.stdout


@pytest.mark.slow
@needs_cuda_build
def test_training_with_and_without_cuda_graphs():
    files = [TESTS / "gpu/test_replay.py", TESTS / "gpu/test_training.py"]
    on_mock("-m", "pytest", *files, "-k", "test_replay.py or (se_e2_a and not HybridMuon)")


@pytest.mark.slow
@needs_cuda_build
def test_real_kernels_and_the_tools_that_build_them():
    on_mock("--null", "-m", "pytest", TESTS / "gpu/test_tools.py")


@pytest.mark.slow
@needs_cuda_build
def test_gpu_check_lists_what_is_left_and_goes_on(tmp_path):
    command = [GPU_CHECK, "--out", tmp_path, "--only", "test/cuda_graphs"]
    on_mock(*command, "--minutes", "0", status=3)
    assert "test/cuda_graphs" in (tmp_path / "report.md").read_text().partition("Not yet run")[2]
    on_mock(*command)
    assert "| test/cuda_graphs | passed" in (tmp_path / "report.md").read_text()
    assert list(json.loads((tmp_path / "results.json").read_text())["jobs"]) == ["test/cuda_graphs"]


def test_the_inputs_of_gpu_check_are_valid():
    configs = [job.config for job in runpy.run_path(str(GPU_CHECK))["all_jobs"]() if job.config]
    assert configs
    for config in configs:
        parse_input(config, "gpu_check")
