import csv
import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from gidnet import Detector, ablate, train, val
from gidnet.checkpoint import load_checkpoint
from gidnet.demo import add_target
from gidnet.training.batches import CropBatches
from gidnet.training.recipe import load_recipe
from gidnet.training.splits import split_training_clips
from gidnet.training.step import Step
from smalltargets.errors import InputError
from smalltargets.files import write_text


def read_history(out):
    with (Path(out) / "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def same_weights(first, second):
    a, b = (load_checkpoint(Path(out) / "last.safetensors")[1] for out in (first, second))
    return a.keys() == b.keys() and all(np.array_equal(a[name], b[name]) for name in a)


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr("gidnet.training.loop.write_plots", lambda *_: None)


def test_training_learns_and_reports(trained, demo_set, capsys):
    rows = read_history(trained)
    assert [int(row["epoch"]) for row in rows] == list(range(1, 21))
    assert float(rows[-1]["loss"]) < float(rows[0]["loss"])
    assert all((trained / name).stat().st_size > 1000 for name in ("curves.png", "samples.png"))
    val.main(["--data", str(demo_set), "--weights", str(trained / "model.safetensors"), "--json"])
    assert json.loads(capsys.readouterr().out)["IoU"] > 60


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "adagrad"])
def test_a_killed_run_resumes_to_the_same_weights(tiny_arguments, monkeypatch, no_plots, optimizer):
    arguments = [*tiny_arguments, f"optimizer={optimizer}", "settle=0.3", "--epochs", "3"]
    train.main([*arguments, "--out", "whole"])
    real, calls = Step.__call__, iter(range(100))

    def interrupt_step(*args):
        if next(calls) == 13:
            raise KeyboardInterrupt
        return real(*args)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Step, "__call__", interrupt_step)
        patch.setattr("gidnet.training.loop._SAVE_SECONDS", 0)  # so that it resumes inside an epoch
        train.main([*arguments, "--out", "broken"])
    assert len(read_history("broken")) == 1
    train.main(["--resume", "--out", "broken", "--device", "cpu"])
    assert same_weights("whole", "broken")
    assert [row["loss"] for row in read_history("whole")] == [row["loss"] for row in read_history("broken")]


def test_streaming_gives_the_same_run_and_another_seed_does_not(tiny_arguments, no_plots):
    for out, more in (("held", []), ("streamed", ["--memory-gb", "0", "--workers", "1"]), ("other", ["--seed", "1"])):
        train.main([*tiny_arguments, "--epochs", "1", "--out", out, *more])
    assert same_weights("held", "streamed")
    assert not same_weights("held", "other")


def test_a_full_disk_leaves_the_checkpoint_resumable(tiny_arguments, monkeypatch, no_plots):
    train.main([*tiny_arguments, "--epochs", "1"])
    out = Path("runs/gidnet/train")
    before = (out / "last.safetensors").read_bytes()

    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="No space left"):
        patch.setattr(os, "fsync", raise_disk_full)
        train.main(["--resume", "--epochs", "2"])
    assert (out / "last.safetensors").read_bytes() == before
    train.main(["--resume", "--epochs", "2"])
    assert len(read_history(out)) == 2


def test_a_non_finite_loss_never_reaches_a_checkpoint(tiny_arguments, monkeypatch, no_plots):
    real = CropBatches.__getitem__

    def corrupt_batch(self, request):
        batch = real(self, request)
        return batch._replace(images=batch.images * np.nan) if request.step == 12 else batch

    monkeypatch.setattr(CropBatches, "__getitem__", corrupt_batch)
    with pytest.raises(SystemExit, match="not finite"):
        train.main([*tiny_arguments, "--epochs", "3", "--out", "run"])
    header, arrays = load_checkpoint(Path("run/last.safetensors"))
    assert header.training["progress"]["step"] == 9
    assert all(np.isfinite(array).all() for array in arrays.values())


def test_minutes_fit_the_schedule_to_the_clock(tiny_arguments, monkeypatch, no_plots):
    ticks = iter(range(10**6))
    monkeypatch.setattr("gidnet.training.loop.time", type("Clock", (), {"monotonic": lambda: next(ticks)}))
    train.main([*tiny_arguments, "--minutes", "0.5", "--out", "run"])
    last = read_history("run")[-1]
    assert float(last["seconds"]) == 30
    assert float(last["lr"]) < 0.01 * load_recipe("default").lr


def test_an_existing_run_is_neither_overwritten_nor_resumed_with_other_settings(trained, tiny_arguments):
    with pytest.raises(SystemExit, match="already holds a run"):
        train.main([*tiny_arguments, "--out", str(trained)])
    with pytest.raises(SystemExit, match="has seed 0, not 3"):
        train.main(["--resume", "--out", str(trained), "--seed", "3"])


def test_fine_tuning_starts_from_the_shipped_weights(demo_set, no_plots):
    train.main(["--data", str(demo_set), "--weights", "--epochs", "1", "--out", "run"])
    assert float(read_history("run")[-1]["Pd"]) == 100


def test_the_paper_recipe(demo_set, no_plots):
    recipe = load_recipe("paper")
    stated = {"model": "gidnet", "optimizer": "adagrad", "lr": 0.05, "epochs": 800, "size": 256, "loss": {"sls": 1}}
    assert {key: getattr(recipe, key) for key in stated} == stated
    small = ["--set", "size=32", "crops=[32]", "plain_iou_epochs=1"]
    train.main(["--data", str(demo_set), "--recipe", "paper", *small, "--epochs", "2", "--out", "run"])
    assert [row["step"] for row in read_history("run")] == ["5", "10"]


@pytest.mark.parametrize(
    "change", ["lr=fast", "lr=0", "nonsense=1", "crops=[]", "loss={dice: 1}", "warmup=2", "zoom=["]
)
def test_bad_recipes_are_refused(change):
    with pytest.raises(InputError, match=change.partition("=")[0]):
        load_recipe("default", [change])


def test_only_the_last_fraction_of_a_run_is_settled(tiny_arguments, monkeypatch, no_plots):
    real, varied = CropBatches.__getitem__, []
    monkeypatch.setattr(CropBatches, "__getitem__", lambda self, at: varied.append(not at.settled) or real(self, at))
    train.main([*tiny_arguments, "settle=0.25", "--epochs", "4", "--out", "run"])
    assert varied == [True] * 27 + [False] * 9


def test_an_albumentations_file_is_applied(tiny_arguments, no_plots, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    albumentations = pytest.importorskip("albumentations")
    albumentations.save(albumentations.Compose([albumentations.GaussNoise(p=1)]), "noise.json")
    for out, more in (("plain", []), ("noisy", ["--augment", "noise.json"]), ("again", ["--augment", "noise.json"])):
        train.main([*tiny_arguments, "--epochs", "1", "--out", out, *more])
    assert same_weights("noisy", "again") and not same_weights("plain", "noisy")


@pytest.mark.slow
def test_two_ranks_resume_exactly_and_reduce_exactly(tiny_arguments, demo_set, capsys):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    # The first run also keeps a copy of an early checkpoint, as a kill would have left it.
    write_text(
        Path("keeping.py"),
        "import shutil\nfrom gidnet import train\nfrom gidnet.training.loop import Trainer, get_rank\n"
        "save = Trainer._save_checkpoint\n"
        "def keep(self):\n"
        "    save(self)\n"
        "    if get_rank() == 0 and len(self.progress.history) == 6: shutil.copytree('whole', 'broken')\n"
        "Trainer._save_checkpoint = keep\ntrain.main()\n",
    )
    arguments = [*tiny_arguments, "val_share=0.25", "lr=0.03", "--epochs", "20", "--out", "whole"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    for command in (
        ["keeping.py", *arguments],
        ["-m", "gidnet.train", "--resume", "--out", "broken", "--device", "cpu"],
    ):
        subprocess.run([*launch, *command], check=True, timeout=200, env=environment)
    assert same_weights("whole", "broken")

    held_out = split_training_clips(demo_set, 0.25)[1]
    for directory in ("images", "masks"):
        Path(directory).symlink_to(demo_set / directory)
    write_text(Path("val.txt"), "\n".join(sample.name for sample in held_out))
    val.main(["--data", ".", "--weights", "whole/model.safetensors", "--backend", "torch", "--device", "cpu", "--json"])
    alone, together = json.loads(capsys.readouterr().out), read_history("whole")[-1]
    assert alone["IoU"] > 0
    assert all(alone[key] == pytest.approx(float(together[key])) for key in ("IoU", "nIoU", "Pd", "Fa", "F1"))


def test_ablation_builds_every_variant(tiny_arguments, no_plots):
    ablate.main([*tiny_arguments, "--epochs", "1", "--thetas", "0.3", "--out", "study"])
    built = [load_checkpoint(path)[0].architecture for path in Path("study").glob("*/model.safetensors")]
    assert {(a.theta, a.sfp) for a in built} == {(0, False), (0.7, False), (0, True), (0.7, True), (0.3, True)}
    assert len(Path("study/ablation.csv").read_text().splitlines()) == 6


def test_unreadable_checkpoints_name_the_cause(trained):
    Path("cut.safetensors").write_bytes((trained / "model.safetensors").read_bytes()[:5000])
    save_file({}, "foreign.safetensors")
    save_file({}, "future.safetensors", {"gidnet": '{"format": 99}'})
    for name, message in (("cut", "truncated"), ("foreign", "not written by gidnet"), ("future", "upgrade")):
        with pytest.raises(InputError, match=message):
            Detector(f"{name}.safetensors")


def test_a_format_1_checkpoint_gives_its_answers_and_resumes(demo_set, no_plots):
    Path("old").mkdir()
    stored = shutil.copy(Path(__file__).with_name("format-1.safetensors"), "old/last.safetensors")
    frame = np.full((32, 32), 50, np.float32)
    add_target(frame, 12, 20)
    for weights, backend in ((stored, "torch"), (Path(__file__).with_name("format-1.onnx"), "onnx")):
        logits = Detector(weights, backend=backend, precision="fp32")(frame.astype(np.uint8)).logits
        assert logits.mean() == pytest.approx(-10.8813, abs=1e-3)  # as the release that wrote it answered
    train.main(["--resume", "--out", "old", "--data", str(demo_set), "--epochs", "21"])
    assert len(read_history("old")) == 21


def test_a_format_2_checkpoint_gives_its_answers_and_resumes(demo_set, no_plots):
    Path("old").mkdir()
    stored = shutil.copy(Path(__file__).with_name("format-2.safetensors"), "old/last.safetensors")
    frame = np.full((32, 32), 200, np.float32)
    add_target(frame, 12, 20, peak=-80)  # the checkpoint was trained on black-hot frames
    (target,) = Detector(stored, backend="torch", precision="fp32")(frame.astype(np.uint8)).targets
    assert (target.x, target.y, target.confidence) == pytest.approx((11.9998, 19.8335, 1.0), abs=1e-3)
    train.main(["--resume", "--out", "old", "--data", str(demo_set), "--epochs", "21"])
    assert len(read_history("old")) == 21
