import os
import tempfile

# Several test processes share one GPU, and tuning XLA's own products only costs time here.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")

import hypothesis
import jax
import numpy as np
import pytest

import jaxbf16
from jaxbf16._runtime.warn import warn_once

jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 8)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=12,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, without a GPU")


def pytest_configure(config):
    """Gives the run one compilation cache, which its workers and their subprocesses inherit."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        configure(compilation_cache_dir=folder.name, persistent_cache_min_compile_time_secs=0.05)


def configure(**options):
    for name, value in options.items():
        jax.config.update(f"jax_{name}", value)
        os.environ[f"JAX_{name.upper()}"] = str(value)


def pytest_collection_modifyitems(items):
    """Puts the optimized tests first, so that no process must forget what it has compiled."""
    items.sort(key=lambda item: not item.get_closest_marker("optimized"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (found := jaxbf16.capabilities()).fp8_gemm:
        (pytest.fail if item.config.getoption("--require-gpu") else pytest.skip)(found.why)

    # Compiling takes most of a CPU's time, so only tests of exact bits get optimized code there.
    quick = jax.default_backend() == "cpu" and not item.get_closest_marker("optimized")
    if quick != jax.config.values["jax_disable_most_optimizations"]:
        configure(disable_most_optimizations=quick)
        if not quick:
            jax.clear_caches()  # JAX would reuse what it compiled quickly.


@pytest.fixture(params=["xla", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_backend(request):
    return request.param


@pytest.fixture(
    params=["xla", *(pytest.param(b, marks=pytest.mark.gpu) for b in ("cuda", "cublaslt"))]
)
def gemm_backend(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def fresh_warnings():
    warn_once.cache_clear()
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture
def on_cpu():
    """For tests of the eight simulated devices, on a machine that may have a GPU too."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield
