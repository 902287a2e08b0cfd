"""A build that lacks a tool says which one, and names both ways out."""

import os
import shutil
import subprocess
import venv
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[2]
CMAKE = shutil.which("cmake")

pytestmark = pytest.mark.skipif(CMAKE is None, reason="needs cmake")


def failure_of_configuring(folder, *options, **variables):
    """Returns CMake's only error, on one line, from a machine with nothing on its PATH."""
    kept = {name: os.environ[name] for name in ("HOME", "LD_LIBRARY_PATH") if name in os.environ}
    # A version manager's cmake is a script that needs the PATH, so it starts the real one.
    script = folder / "where.cmake"
    script.write_text('message("${CMAKE_COMMAND}")')
    cmake = subprocess.run([CMAKE, "-P", script], capture_output=True, text=True, check=True)
    # CMake wants a make program before it looks for compilers. Nothing is built, so any will do.
    (folder / "bin").mkdir()
    (folder / "bin/make").symlink_to(shutil.which("true"))
    result = subprocess.run(
        [
            cmake.stderr.strip(),
            *("-S", PROJECT, "-B", folder / "build"),
            "-DCMAKE_FIND_USE_CMAKE_SYSTEM_PATH=OFF",
            *options,
        ],
        env={**kept, "PATH": str(folder / "bin"), **variables},
        capture_output=True,
        text=True,
    )
    assert result.returncode != 0
    assert result.stderr.count("CMake Error") == 1, result.stderr
    return " ".join(result.stderr.split())


@pytest.mark.parametrize("variables", [{}, {"CXX": "g++"}], ids=["unnamed", "named"])
def test_a_missing_compiler_is_explained(tmp_path, variables):
    message = failure_of_configuring(tmp_path, **variables)
    assert "needs a C++17 compiler" in message
    assert "Install a compiler" in message
    assert "JAXBF16_PURE_PYTHON=1" in message


def test_a_missing_nvcc_is_explained(tmp_path):
    # The Python that runs the tests may have NVIDIA's wheels.
    venv.create(tmp_path / "bare", symlinks=True)
    message = failure_of_configuring(
        tmp_path,
        f"-DPython_EXECUTABLE={tmp_path / 'bare/bin/python'}",
        "-DCMAKE_CXX_COMPILER=g++",  # A compiler named this way is not tried until nvcc is found.
    )
    assert "needs CUDA 13's nvcc" in message
    assert "nvcc on PATH" in message
    assert "--no-build-isolation" in message
    assert "JAXBF16_PURE_PYTHON=1" in message
