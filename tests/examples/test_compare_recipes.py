import re

import compare_recipes
import jax
import pytest
from lm.text import Corpus
from lm.training import Run


@pytest.mark.parametrize(
    ("other_seed", "fp8", "expected"),
    [
        (2.002, 2.004, ["+0.20%", "yes", "no"]),
        (1.98, 2.01, ["+0.50%", "no", "yes"]),
        (2.002, 1.99, ["-0.50%", "no", "no"]),
        (2.002, float("nan"), ["+nan%", "no", "no"]),
    ],
)
def test_the_table_says_which_bound_holds(other_seed, fp8, expected):
    runs = [Run("run", [], loss, 1) for loss in (2.0, other_seed, fp8)]
    *_, second, last = compare_recipes.compare(runs).splitlines()
    assert last.split()[2:] == expected
    assert len(second.split()) == 3


def test_all_runs_learn_and_are_plotted(tmp_path, capsys, monkeypatch):
    text = b"".join(b"%d is less than %d.\n" % (i, i + 1) for i in range(200))
    monkeypatch.setattr(
        compare_recipes, "read_standard_library", lambda: Corpus("sums", text, 1, 0)
    )
    plot = tmp_path / "recipes.png"
    sizes = ["--steps=12", "--width=128", "--layers=1", "--batch=4", "--seq-len=64"]
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        compare_recipes.main([*sizes, f"--plot={plot}"])
    losses = [float(loss) for loss in re.findall(r"\d\.\d{4}", capsys.readouterr().out)]
    assert len(losses) == 5
    assert max(losses) < 4  # Guessing gives 5.5.
    assert len(set(losses)) > 2  # Both the seed and the recipes have an effect.
    assert losses[2:] == pytest.approx([losses[0]] * 3, rel=0.03)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_a_bad_size_is_named():
    with pytest.raises(SystemExit, match="--seq-len must be positive"):
        compare_recipes.main(["--seq-len=0"])
