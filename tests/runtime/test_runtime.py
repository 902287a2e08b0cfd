import ctypes
import doctest
import importlib
import importlib.metadata
import inspect
import pkgutil
import re
import subprocess
import sys
import types
import warnings

import jax
import jax.numpy as jnp
import optax
import pytest
from programs import custom_calls, lowered_for_cuda

import jaxbf16
from jaxbf16._runtime import backends, cuda, extension


def fake_gpu(capability, version="cuda 13000"):
    return types.SimpleNamespace(
        platform="gpu",
        device_kind="Some GPU",
        compute_capability=capability,
        core_count=132,
        client=types.SimpleNamespace(platform_version=version),
    )


def python(*arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_importing_starts_no_device_and_sets_no_flag():
    script = """
import sys, jax
from jax._src import xla_bridge
before = dict(jax.config.values)
import jaxbf16
print(xla_bridge.backends_are_initialized(), before == dict(jax.config.values), "jaxbf16._native" in sys.modules)
"""  # noqa: E501
    assert python("-c", script).split() == ["False", "True", "False"]


def test_self_check():
    report = python("-m", "jaxbf16")
    assert f"jax {jax.__version__}" in report
    assert ("cublaslt" if jaxbf16.capabilities().fp8_gemm else "need an NVIDIA Hopper") in report
    assert report.count(" ok ") >= 6


def test_docstring_examples():
    names = [module.name for module in pkgutil.walk_packages(jaxbf16.__path__, "jaxbf16.")]
    modules = [importlib.import_module(name) for name in names if name != extension.MODULE]
    names = {"jax": jax, "jnp": jnp, "optax": optax, "jaxbf16": jaxbf16}
    results = [doctest.testmod(module, extraglobs=names) for module in [jaxbf16, *modules]]
    failed, attempted = map(sum, zip(*results, strict=True))
    written = sum(inspect.getsource(module).count(">>> ") for module in modules)
    assert (failed, attempted) == (0, written)


@pytest.mark.parametrize(
    ("device", "bf16", "why"),
    [
        (jax.devices("cpu")[0], True, "cpu is not an NVIDIA GPU"),
        (fake_gpu("7.5"), False, "bf16 needs compute capability 8.0"),
        (fake_gpu("8.0"), True, "Some GPU has 8.0"),
        (fake_gpu("10.0"), True, "Some GPU has 10.0"),
        (fake_gpu("gfx942", "rocm 7"), True, "Some GPU is not an NVIDIA GPU"),
        (fake_gpu("gfx90a:sramecc+:xnack-", "rocm 7"), True, "Some GPU is not an NVIDIA GPU"),
        (fake_gpu("gfx1100", "rocm 7"), True, "Some GPU is not an NVIDIA GPU"),
        (fake_gpu("gfx906", "rocm 7"), False, "bf16 needs an AMD CDNA or RDNA 3 GPU"),
        (fake_gpu("gfx1030", "rocm 7"), False, "Some GPU is gfx1030"),
        (types.SimpleNamespace(platform="tpu", device_kind="TPU v5"), True, "TPU v5 is not an"),
    ],
)
def test_capabilities_without_a_fast_path(device, bf16, why):
    found = jaxbf16.capabilities(device)
    assert (found.bf16, found.fp8_gemm) == (bf16, False)
    assert why in found.why


@pytest.mark.parametrize(
    ("jaxlib", "cublaslt", "message"),
    [
        ("0.10.2", 120803, r"needs cuBLAS 12\.9\.0 or later, found 12\.8\.3"),
        ("9.0.0", 130100, r"built against jaxlib 9\.0\.0, which is newer than the installed"),
    ],
)
def test_mismatched_libraries_are_named(jaxlib, cublaslt, message, monkeypatch):
    native = types.ModuleType(extension.MODULE)
    native.__spec__, native.jaxlib_version, native.cublaslt_version = 1, jaxlib, lambda: cublaslt
    monkeypatch.setitem(sys.modules, extension.MODULE, native)
    with pytest.raises(extension.Unavailable, match=message):
        extension.load()


@pytest.mark.parametrize("compiles", [True, False])
def test_any_other_device_is_asked_to_compile(compiles, monkeypatch):
    class Plugin:
        platform, device_kind = "plugin", "Some chip"

    def refuse(self):
        raise jax.errors.JaxRuntimeError("UNIMPLEMENTED: BF16")

    on_cpu = jax.sharding.SingleDeviceSharding(jax.devices("cpu")[0])
    monkeypatch.setattr(jax.sharding, "SingleDeviceSharding", lambda device: on_cpu)
    if not compiles:
        monkeypatch.setattr(jax.stages.Lowered, "compile", refuse)
    found = jaxbf16.capabilities(Plugin())
    assert found.bf16 == compiles
    assert ("does not compile for Some chip (UNIMPLEMENTED: BF16)" in found.why) != compiles


def test_a_library_that_does_not_load_is_named(monkeypatch):
    def fail(name):
        raise ImportError("libcublasLt.so.13: cannot open shared object file")

    loader = types.SimpleNamespace(util=types.SimpleNamespace(find_spec=str), import_module=fail)
    monkeypatch.setattr(extension, "importlib", loader)
    with pytest.raises(extension.Unavailable, match=r"libcublasLt\.so\.13: cannot open .* cuda13"):
        extension.load()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: jaxbf16.quantize(x, backend="cuda"),
        lambda x: jaxbf16.split(x, 0, 2, backend="cuda"),
        lambda x: jaxbf16.fp8_gemm(*[jaxbf16.quantize(x)] * 2, backend="cublaslt"),
        lambda x: jaxbf16.matmul(x, x, recipe=jaxbf16.Recipe(backend="cublaslt")),
    ],
)
def test_a_named_back_end_that_cannot_serve_says_why(call):
    with pytest.raises(ValueError, match=r"back end cannot serve: .* Hopper .* is for cpu"):
        call(jax.device_put(jnp.ones((4, 4)), jax.devices("cpu")[0]))


@pytest.mark.usefixtures("fresh_warnings")
def test_auto_on_another_gpu_warns_once(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda backend: [fake_gpu("8.0")])
    x = jax.ShapeDtypeStruct((128, 128), jnp.bfloat16)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        text = lowered_for_cuda(lambda x: jaxbf16.matmul(jaxbf16.matmul(x, x), x), x)
    [warning] = caught
    assert 'slow "xla" back end' in str(warning.message)
    assert "Some GPU has 8.0" in str(warning.message)
    assert not custom_calls(text, "fp8_gemm")


def test_the_xla_recipe_makes_no_custom_call():
    x, recipe = jnp.ones((128, 128)), jaxbf16.Recipe(backend="xla")
    gradient = jax.grad(lambda x: jaxbf16.matmul(x, x, recipe=recipe).sum())
    assert "custom_call" not in lowered_for_cuda(gradient, x)


UNINSTALL = r"first run `pip uninstall jax-cuda12-plugin jax-cuda12-pjrt`.* then install .* cuda13"
UPGRADE = r"runs CUDA 12\.8 at most.* upgrade the driver to 580"


@pytest.mark.usefixtures("fresh_warnings")
@pytest.mark.parametrize(
    ("driver", "plugin", "remedy"),
    [(13000, 12090, UNINSTALL), (12080, 13000, UPGRADE), (12080, 12090, f"{UPGRADE}.*{UNINSTALL}")],
)
def test_an_old_cuda_gets_its_remedy_and_the_xla_back_end(driver, plugin, remedy, monkeypatch):
    device = fake_gpu("9.0", f"PJRT C API\ncuda {plugin}")
    monkeypatch.setattr(jax, "local_devices", lambda backend: [device])
    monkeypatch.setattr(cuda, "driver_version", lambda: driver)
    found = jaxbf16.capabilities(device)
    assert (found.bf16, found.fp8_gemm) == (True, False)
    assert re.search(remedy, found.why)

    x = jax.ShapeDtypeStruct((128, 128), jnp.bfloat16)
    with pytest.warns(UserWarning, match=remedy):
        assert "custom_call" not in lowered_for_cuda(jaxbf16.matmul, x, x)
    with pytest.raises(ValueError, match=remedy):
        lowered_for_cuda(lambda x: jaxbf16.quantize(x, backend="cuda"), x)


@pytest.mark.parametrize("driver", [None, 12080, 13000])
def test_an_old_driver_is_named_where_jax_fell_back_to_the_cpu(driver, monkeypatch):
    monkeypatch.setattr(cuda, "driver_version", lambda: driver)
    why = jaxbf16.capabilities(jax.devices("cpu")[0]).why
    assert bool(re.search(UPGRADE, why)) == (driver == 12080)


def test_nobody_is_told_to_add_a_second_cuda_plugin(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", {"jax-cuda12-plugin": "0.10.2"}.__getitem__)
    assert re.search(UNINSTALL, cuda.how_to_install())


@pytest.mark.gpu
def test_the_driver_and_the_card_describe_themselves():
    listed = subprocess.run(["nvidia-smi"], capture_output=True, text=True, check=True).stdout
    major, minor = map(int, re.search(r"CUDA.*Version: (\d+)\.(\d+)", listed).groups())
    assert cuda.driver_version() == 1000 * major + 10 * minor
    assert re.search(r"cuda 13\d{3}", jax.devices()[0].client.platform_version)

    driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    multiprocessor_count = 16  # CUDA's number for that attribute.
    assert driver.cuDeviceGetAttribute(ctypes.byref(count), multiprocessor_count, 0) == 0
    assert backends.multiprocessor_count() == count.value
