"""Every Python block of the manual and of the public docstrings runs.

A page's blocks run in order, as one script in an empty folder. The script has a process of its own
with eight CPU devices, so it sees JAX's default settings, and a mesh works beside a GPU too.
"""

import ast
import importlib.util
import inspect
import os
import subprocess
import sys
from pathlib import Path

import frameworks
import pytest
from manual import PAGES, python_blocks

import jaxbf16

# A page that imports one of these is skipped where that is not installed. .ci/run installs them.
OPTIONAL_PACKAGES = {"haliax", "keras", "levanter", "maxtext"}

DOCSTRING_IMPORTS = "import jax, jax.numpy as jnp, jaxbf16"

RUN_EACH_SCRIPT = """
import runpy, sys
scripts, sys.argv[1:] = sys.argv[1:], []
for script in scripts:
    runpy.run_path(script, run_name="__main__")
"""


def script_of(markdown):
    """Each block stays on its own lines, so that a traceback's line numbers are the page's."""
    script = ""
    for line, code in python_blocks(markdown):
        script += "\n" * (line - script.count("\n")) + code
    return script


def imports_of(script):
    """Dotted names, such as `flax.nnx` for `from flax import nnx`."""
    for node in ast.walk(ast.parse(script)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def why_it_cannot_run(script):
    for name in imports_of(script):
        package = name.partition(".")[0]
        if package in OPTIONAL_PACKAGES and importlib.util.find_spec(package) is None:
            return f"{package} is not installed"
        if name.startswith("flax.nnx") and frameworks.nnx is None:
            return frameworks.why_no_nnx
    return ""


def run(scripts, folder):
    """Runs each of `{name: script}` in a namespace of its own."""
    paths = [folder / f"{name}.snippets" for name in scripts]
    for path, script in zip(paths, scripts.values(), strict=True):
        path.write_text(script, encoding="utf-8")
    (folder / "empty").mkdir()
    # The process must find the same jaxbf16 from its own folder.
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    search_path = [Path(jaxbf16.__file__).parents[1], *inherited]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, search_path)),
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "8",
        "HF_HUB_OFFLINE": "1",
        "KERAS_HOME": str(folder / "keras"),
    }
    result = subprocess.run(
        [sys.executable, "-c", RUN_EACH_SCRIPT, *paths],
        cwd=folder / "empty",
        env=environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr[-6000:]


def public_docstrings():
    for name in jaxbf16.__all__:
        public = getattr(jaxbf16, name)
        yield name, inspect.getdoc(public)
        if inspect.isclass(public):
            members = (member for member in vars(public) if not member.startswith("_"))
            yield from ((f"{name}.{m}", inspect.getdoc(getattr(public, m))) for m in members)


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if python_blocks(text)])
def test_a_page_runs(page, tmp_path):
    script = script_of(PAGES[page])
    if why := why_it_cannot_run(script):
        pytest.skip(why)
    run({Path(page).name: script}, tmp_path)


def test_the_docstrings_run(tmp_path):
    """tests/runtime/test_runtime.py runs the examples that start with `>>>`."""
    scripts = {name: script_of(text or "") for name, text in public_docstrings()}
    runnable = {
        name: DOCSTRING_IMPORTS + script
        for name, script in scripts.items()
        if script and not why_it_cannot_run(script)
    }
    assert runnable
    run(runnable, tmp_path)


BROKEN_PAGE = """\
```python
import jax
```

```sh
this is not Python
```

1. A block in a list counts too.

   ```python
   raise RuntimeError(f"{jax.device_count()} devices")
   ```
"""


def test_a_broken_block_fails_at_its_line(tmp_path):
    with pytest.raises(AssertionError, match=r"(?s)broken.md.snippets\", line 12,.*: 8 devices"):
        run({"broken.md": script_of(BROKEN_PAGE)}, tmp_path)


def test_a_block_in_a_docstrings_section_counts():
    assert script_of("Examples:\n    ```python\n    x = 1\n    ```") == "\n\nx = 1\n"


def test_only_an_optional_package_skips_a_page(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda package: None)
    assert why_it_cannot_run("from keras.layers import Dense") == "keras is not installed"
    assert not why_it_cannot_run("import a_misspelled_package")


def test_the_pages_are_found():
    assert python_blocks(PAGES["README.md"])
    assert "docs/reference/layers.md" in PAGES
