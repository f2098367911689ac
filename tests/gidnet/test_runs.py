"""No command loses earlier work, ignores an option or scores what it trained on."""

import shutil
import signal
from pathlib import Path

import cv2
import numpy as np
import pytest

from gidnet import ablate, predict, train, val
from gidnet.checkpoint import load_checkpoint
from gidnet.demo import write_demo_set
from gidnet.training.recipe import load_recipe
from gidnet.training.step import Step
from smalltargets.errors import OptionError
from smalltargets.io.images import write_image


def test_resume_takes_moved_data_but_not_other_data(trained, demo_set):
    shutil.copytree(trained, "runs/gidnet/train")
    weights = (path := Path("runs/gidnet/train/model.safetensors")).read_bytes()
    other = write_demo_set(Path("other"), train=4, test=1, size=48)
    with pytest.raises(SystemExit, match="not on"):
        train.main(["--resume", "--data", str(other)])
    with pytest.raises(SystemExit, match="another budget"):
        train.main(["--resume", "--data", str(demo_set), "--epochs", "30"])
    assert path.read_bytes() == weights
    train.main(["--resume", "--data", str(shutil.copytree(demo_set, "moved"))])


def test_sigterm_saves_the_step_that_it_interrupts(tiny_arguments, monkeypatch):
    take_step = Step.__call__
    monkeypatch.setattr(Step, "__call__", lambda *args: signal.raise_signal(signal.SIGTERM) or take_step(*args))
    with pytest.raises(SystemExit) as exit_info:
        train.main([*tiny_arguments, "--out", "run"])
    assert exit_info.value.code == 143
    assert load_checkpoint(Path("run/last.safetensors"))[0].training["progress"]["step"] == 1


def test_repeated_options_add_up(tiny_arguments):
    other = write_demo_set(Path("other"), train=4, test=1, size=48)
    train.main([*tiny_arguments, "--data", str(other), "--set", "lr=1e-4", "--epochs", "1", "--out", "run"])
    run = load_checkpoint(Path("run/last.safetensors"))[0].training["run"]
    assert (len(run["data"]), run["recipe"]["lr"], run["recipe"]["batch"]) == (2, 1e-4, 2)


def test_weights_refuse_another_architecture(demo_set):
    with pytest.raises(SystemExit, match="--weights decides"):
        train.main(["--data", str(demo_set), "--weights", "--set", "architecture={theta: 0.1}"])
    with pytest.raises(SystemExit, match="--weights fixes"):
        ablate.main(["--data", str(demo_set), "--weights"])


def test_recipe_values_are_converted_or_refused():
    recipe = load_recipe("default", ["architecture={theta: 5e-1}", "loss={pixel: 1e-2}"])
    assert (recipe.get_architecture().theta, recipe.loss) == (0.5, {"pixel": 0.01})
    for change in ("zoom=[2,1]", "architecture={widths: [16]}", "lr=.nan"):
        with pytest.raises(OptionError, match=r"zoom|widths|lr"):
            load_recipe("default", [change])


def test_data_without_lists_is_scored_only_if_it_was_not_trained_on(trained, demo_set):
    shutil.copytree(demo_set, "copy", ignore=shutil.ignore_patterns("*.txt"))
    arguments = ["--data", "copy", "--weights", str(trained / "model.safetensors"), "--backend", "torch"]
    with pytest.raises(SystemExit, match=r"trained on \d+ of the 26"):
        val.main(arguments)
    for path in Path("copy").glob("*/scene_0[01]*"):
        path.unlink()
    val.main(arguments)


def test_val_keeps_a_training_runs_curves(trained, demo_set):
    with pytest.raises(SystemExit, match="another command"):
        val.main(["--data", str(demo_set), "--top-hat", "--overwrite", "--out", str(shutil.copytree(trained, "run"))])


def test_predictions_of_other_sources_or_options_are_kept(scene):
    for day in ("day1", "day2"):
        write_image(Path(day, "1.png"), scene([(40, 50)]))
    predict.main(["day1", "--out", "out"])
    with pytest.raises(SystemExit, match="day1"):
        predict.main(["day2", "--out", "out"])
    for threshold in ("0.4", "0.6", "0.4"):
        predict.main([".", "--threshold", threshold])
    assert [len(path.read_text().splitlines()) for path in Path("runs/gidnet").glob("*/targets.csv")] == [3, 3]


def test_each_saved_prediction_has_its_own_scale(demo_set, capsys):
    Path("saved").mkdir()
    for index, path in enumerate(sorted((demo_set / "masks").iterdir())):
        mask = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
        if index % 3:
            write_image(Path("saved", path.name), mask // (255 if index % 3 == 1 else 1))
        else:
            np.save(Path("saved", path.stem), np.where(mask, 1.0001, 0.001))
    val.main(["--data", str(demo_set), "--predictions", "saved"])
    assert "IoU 100.00" in capsys.readouterr().out
