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
    runs = {"bf16": (2.0, other_seed), "FP8": (fp8,)}
    table = compare_recipes.compare({k: [Run(k, [], x, 1) for x in own] for k, own in runs.items()})
    *_, first, last = table.splitlines()
    assert last.split()[2:] == expected
    assert len(first.split()) == 3


def test_with_several_seeds_the_means_are_compared():
    runs = {"bf16": (2.0, 2.2), "FP8": (2.042, 2.2)}
    table = compare_recipes.compare({k: [Run(k, [], x, 1) for x in own] for k, own in runs.items()})
    assert table.splitlines()[-1].split() == ["FP8", "2.0420,", "2.2000", "+1.00%", "no", "yes"]


def test_all_runs_learn_and_are_plotted(tmp_path, capsys, monkeypatch):
    text = b"".join(b"%d is less than %d.\n" % (i, i + 1) for i in range(200))
    monkeypatch.setattr(
        compare_recipes, "read_standard_library", lambda: Corpus("sums", text, 1, 0)
    )
    plot = tmp_path / "recipes.png"
    sizes = ["--steps=12", "--width=128", "--layers=1", "--batch=4", "--seq-len=64"]
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        compare_recipes.main(
            [*sizes, f"--plot={plot}", "--settings", "tile-wgrad", "bf16-wgrad", "head+adamw"]
        )
    losses = [float(loss) for loss in re.findall(r"\d\.\d{4}", capsys.readouterr().out)]
    assert len(losses) == 5
    assert max(losses) < 4  # Guessing gives 5.5.
    assert len(set(losses)) > 2  # Both the seed and the recipes have an effect.
    assert losses[2:] == pytest.approx([losses[0]] * 3, rel=0.03)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_a_bad_size_is_named():
    with pytest.raises(SystemExit, match="--seq-len must be positive"):
        compare_recipes.main(["--seq-len=0"])
