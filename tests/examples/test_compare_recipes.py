import re

import compare_recipes
import jax
import pytest
from lm.text import Corpus
from lm.training import Run


def table(losses):
    def run(name, loss):
        return Run(name, [], loss, 1, loss_in_bf16=loss - 0.0042)

    return compare_recipes.compare({k: [run(k, x) for x in own] for k, own in losses.items()})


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
    *_, first, last = table({"bf16": (2.0, other_seed), "FP8": (fp8,)}).splitlines()
    _, _, gap, _, *verdicts = last.split()
    assert [gap, *verdicts] == expected
    assert len(first.split()) == 3


def test_with_several_seeds_the_means_are_compared():
    last = table({"bf16": (2.0, 2.2), "FP8": (2.063, 2.221)}).splitlines()[-1]
    assert " ".join(last.split()) == "FP8 2.0630, 2.2210 +2.00% ± 1.00% +0.20% no yes"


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
    printed = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"\d\.\d{4}", printed)]
    of_evaluation = [abs(float(share)) for share in re.findall(r"% +(\S+)% +[yn]", printed)]
    assert len(of_evaluation) == 3
    assert 0 < max(of_evaluation) < 1
    assert len(losses) == 5
    assert max(losses) < 4  # Guessing gives 5.5.
    assert len(set(losses)) > 2  # Both the seed and the recipes have an effect.
    assert losses[2:] == pytest.approx([losses[0]] * 3, rel=0.03)
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def trained(monkeypatch):
    """The names of the runs that were trained. The third is interrupted."""
    names = []

    def train(name, *_, **__):
        names.append(name)
        if len(names) == 3:
            raise KeyboardInterrupt
        return Run(name, [3.0, 2.5], 2 + len(names) / 100, 1.0)

    monkeypatch.setattr(compare_recipes, "train", train)
    return names


@pytest.fixture
def command(tmp_path):
    (text := tmp_path / "$_$.txt").write_text("word " * 100)
    paths = [f"--text={text}", f"--keep={tmp_path / 'runs'}", f"--plot={tmp_path / 'plot.png'}"]
    return [*paths, "--steps=2", "--width=128", "--batch=1", "--seq-len=8", "--settings", "FP8"]


def test_an_interrupted_comparison_goes_on_from_the_kept_runs(command, trained, capsys):
    with pytest.raises(KeyboardInterrupt):
        compare_recipes.main(command)
    compare_recipes.main([*command, "e5m2"])
    assert trained[2:] == ["FP8, seed 0", "FP8, seed 0", "e5m2, seed 0"]
    losses = re.findall(r"\d\.\d{4}", capsys.readouterr().out)
    assert losses == ["2.0100", "2.0200", "2.0400", "2.0500"]


@pytest.mark.filterwarnings("ignore:invalid value encountered in subtract")
@pytest.mark.parametrize("loss", ["nan", "inf"])
def test_a_diverged_run_is_kept_and_reported_alike(command, monkeypatch, capsys, loss):
    def train(name, *_, **__):
        last = float(loss) if "FP8" in name else 2.0
        return Run(name, [3.0, last], last, 1.0, loss_in_bf16=last)

    monkeypatch.setattr(compare_recipes, "train", train)
    compare_recipes.main([*command, "--seeds=2"])
    first = capsys.readouterr().out
    assert re.search(rf"^FP8 +{loss}, {loss} .* no +no$", first, re.MULTILINE)
    monkeypatch.setattr(compare_recipes, "train", lambda *_, **__: pytest.fail("trained again"))
    compare_recipes.main([*command, "--seeds=2"])
    assert capsys.readouterr().out == first


def test_a_tilde_that_the_shell_left_means_the_home_folder(tmp_path, command, trained, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        compare_recipes.main([*command, "--keep=~/runs"])
    assert (tmp_path / "home" / "runs" / "bf16, seed 0.json").exists()
    assert not (tmp_path / "~").exists()


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--steps=3", "had steps 2, not 3"),
        ("--experts=2", "had experts 0, not 2"),
        (f"--text={__file__}", "had text"),
    ],
    ids=["steps", "experts", "text"],
)
def test_kept_runs_of_other_conditions_are_refused(command, trained, option, message):
    with pytest.raises(KeyboardInterrupt):
        compare_recipes.main(command)
    with pytest.raises(SystemExit, match=message):
        compare_recipes.main([*command, option])


@pytest.mark.parametrize("content", ["notes", "[]", "{}", '{"run": {}}'])
def test_a_file_that_is_no_record_is_named_and_left(tmp_path, command, trained, content):
    (tmp_path / "runs").mkdir()
    (file := tmp_path / "runs" / "bf16, seed 0.json").write_text(content)
    with pytest.raises(SystemExit, match=r"seed 0\.json is not a run's record"):
        compare_recipes.main(command)
    assert file.read_text() == content
    assert not trained


def test_a_url_is_no_folder_to_keep_runs_in(capsys):
    with pytest.raises(SystemExit):
        compare_recipes.main(["--keep=s3://bucket/runs"])
    assert "s3://bucket/runs is a URL" in capsys.readouterr().err


def test_a_bad_size_is_named():
    with pytest.raises(SystemExit, match="--seq-len must be positive"):
        compare_recipes.main(["--seq-len=0"])
