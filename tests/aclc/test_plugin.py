"""The plugin as users meet it: fresh processes, with no import line."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml
from ultralytics import YOLO
from ultralytics.nn import tasks

CHECKOUT = Path(__file__).resolve().parents[2]
QUICK = {"imgsz": 64, "batch": 4, "plots": False, "device": "cpu", "workers": 0}

# With -S, Python runs no .pth file, so the libraries are there and this package's hook is not.
LIBRARIES = [str(Path(tasks.__file__).parents[2]), *(path for path in sys.path if path.endswith("-packages"))]
WITHOUT_US = {"PYTHONPATH": os.pathsep.join(LIBRARIES)}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("empty папка")
    command = "train cfg=aclc-aerial.yaml model=aclc.yaml data=aerial-demo.yaml imgsz=96 epochs=2 fraction=0.1"
    words = [*command.split(), "plots=False", f"project={directory}"]
    subprocess.run([Path(sys.executable).with_name("yolo"), *words], cwd=directory, check=True)
    return directory / "train" / "weights" / "best.pt"


def test_the_stock_command_trains_and_its_checkpoint_loads_safely(trained, python):
    script = f"""
from ultralytics import ASSETS, YOLO
model = YOLO({str(trained)!r})
print(type(model.model.model[3]).__name__, model.names, model.ckpt["train_args"]["lr0"])
model.fuse()
model.save("fused.pt")
print("boxes", len(YOLO("fused.pt")(ASSETS / "bus.jpg", conf=1e-6, max_det=7)[0]))
"""
    output = python("-c", script, cwd=trained.parent, ULTRALYTICS_SAFE_LOAD="1")
    assert "LCM {0: 'vehicle', 1: 'ship', 2: 'storage-tank'} 0.003" in output and "boxes 7" in output


def test_val_and_track(trained, tiny_data, tmp_path):
    data, model = tiny_data(), YOLO(trained)
    assert model.val(data=data, project=tmp_path, **QUICK).nt_per_class.sum() > 100
    assert len(model.track(data.parent / "images", tracker="bytetrack.yaml", imgsz=64)) == 8


def test_without_this_package_a_checkpoint_fails_and_installs_nothing(trained, python):
    script = f"""
from ultralytics import YOLO
from ultralytics.nn import tasks
tasks.check_requirements = lambda *args, **kwargs: print("INSTALLING")
YOLO({str(trained)!r})
"""
    output = python("-S", "-c", script, cwd=trained.parent, check=False, **WITHOUT_US)
    assert "ultralytics.nn.modules.aclc" in output.splitlines()[-1] and "INSTALLING" not in output


def test_a_stock_model_trains_exactly_as_without_this_package(tiny_data, python, tmp_path):
    script = f"""
import sys, torch
from ultralytics import YOLO
model, losses = YOLO("yolo11n.yaml"), []
model.add_callback("on_train_batch_end", lambda trainer: losses.append((trainer.loss.item(), torch.get_num_threads())))
model.train(data={str(tiny_data())!r}, epochs=2, nbs=4, project={str(tmp_path)!r}, **{QUICK})
print("\\nRESULT", "ultralytics_aclc" in sys.modules, "ultralytics_aclc.layers" in sys.modules, losses)
"""
    outputs = python("-c", script, cwd=tmp_path), python("-S", "-c", script, cwd=tmp_path, **WITHOUT_US)
    ours, bare = (output.partition("RESULT")[2].splitlines()[0].split(maxsplit=2) for output in outputs)
    assert (ours[:2], bare[:2]) == (["True", "False"], ["False", "False"])
    assert ours[2] == bare[2] and ours[2].count("(") == 4


def custom_ratio(directory):
    path = directory / "aclc-mine.yaml"
    path.write_text(yaml.safe_dump({**tasks.yaml_model_load("aclc.yaml"), "inner_ciou": 0.8}))
    return path


@pytest.mark.slow
def test_resume_in_a_fresh_process_keeps_the_loss_and_ratio(tiny_data, python, tmp_path):
    def interrupt(_):
        raise InterruptedError

    model = YOLO(path := custom_ratio(tmp_path))
    model.add_callback("on_model_save", interrupt)
    with pytest.raises(InterruptedError):
        model.train(data=tiny_data(), epochs=2, project=tmp_path, **QUICK)
    path.unlink()
    script = """
from ultralytics import YOLO
model = YOLO("train/weights/last.pt")
model.train(resume=True)
loss = model.trainer.model.criterion
print("RESULT", model.trainer.start_epoch, loss.bbox_loss.name, loss.bbox_loss.ratio, type(loss.assigner).__name__)
"""
    assert "RESULT 1 inner-ciou 0.8 SparseAssigner" in python("-c", script, cwd=tmp_path)


def test_a_save_that_fails_leaves_the_previous_checkpoint(tiny_data, python, tmp_path):
    script = f"""
import resource
from ultralytics import YOLO
model = YOLO("aclc.yaml")
model.add_callback("on_model_save", lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20)))
model.train(data={str(tiny_data())!r}, epochs=2, project={str(tmp_path)!r}, **{QUICK})
"""
    assert "File too large" in python("-c", script, cwd=tmp_path, check=False)
    assert YOLO(tmp_path / "train/weights/last.pt").ckpt["epoch"] == 0


@pytest.mark.slow
def test_a_ddp_worker_rebuilds_the_layers_loss_and_assigner(tiny_data, python, tmp_path):
    """Runs the very script that Ultralytics hands to each GPU's process."""
    from ultralytics.models.yolo.detect import DetectionTrainer
    from ultralytics.utils.dist import generate_ddp_file

    def report(trainer):
        loss = trainer.model.criterion
        print("RESULT", type(trainer.model.model[13]).__name__, loss.bbox_loss.ratio, type(loss.assigner).__name__)

    settings = {"model": str(custom_ratio(tmp_path)), "data": str(tiny_data()), "project": str(tmp_path), **QUICK}
    trainer = DetectionTrainer(overrides={**settings, "epochs": 1})
    trainer.add_callback("on_train_epoch_end", report)
    assert "RESULT CAFGM 0.8 SparseAssigner" in python(generate_ddp_file(trainer), cwd=tmp_path)


def test_oriented_boxes_train_and_validate(tiny_data, tmp_path):
    model = YOLO("aclc-obb.yaml")
    metrics = model.train(data=tiny_data(oriented=True), epochs=1, project=tmp_path, **QUICK)
    assert model.task == "obb" and metrics.nt_per_class.sum() > 100
    assert model.trainer.loss.isfinite() and type(model.trainer.model.criterion.assigner).__name__ == "SparseAssigner"


def test_the_papers_recipe_leaves_images_as_they_are(tiny_data, monkeypatch):
    from unittest.mock import MagicMock

    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_yolo_dataset
    from ultralytics.data.utils import check_det_dataset
    from ultralytics.utils.checks import check_yaml

    albumentations = MagicMock(__version__="2.0.0")
    albumentations.Compose.return_value = lambda image: {"image": image}
    monkeypatch.setitem(sys.modules, "albumentations", albumentations)
    recipe, data = yaml.safe_load(Path(check_yaml("aclc-paper.yaml")).read_text()), check_det_dataset(tiny_data())
    settings = get_cfg(overrides={**recipe, "imgsz": 192})
    train, val = (build_yolo_dataset(settings, data["train"], 4, data, mode) for mode in ("train", "val"))
    albumentations.Compose.assert_called_once_with([])
    assert all(train[i]["img"].equal(val[i]["img"]) for i in range(8))


def test_starting_python_imports_nothing_heavy(python, tmp_path):
    script = "import sys; print(*sys.modules)"
    added = set(python("-c", script, cwd=tmp_path).split()) - set(python("-S", "-c", script, cwd=tmp_path).split())
    assert {name for name in added if "ultralytics" in name} == {
        "ultralytics_aclc",
        "ultralytics_aclc.constants",
        "ultralytics_aclc.hook",
    }
    assert added.isdisjoint({"torch", "numpy", "typing", "re", "pathlib", "smalltargets"})


@pytest.mark.parametrize(
    "first", ["from ultralytics_aclc.layers import LCM", "from ultralytics import YOLO; import ultralytics_aclc"]
)
def test_an_import_line_serves_where_no_pth_file_runs(first, python, tmp_path):
    paths = os.pathsep.join((str(CHECKOUT), str(CHECKOUT / "tools"), WITHOUT_US["PYTHONPATH"]))
    script = f"{first}\nfrom ultralytics import YOLO\nprint(YOLO('aclc-s.yaml').model.model[3].type)"
    assert "aclc.LCM" in python("-S", "-c", script, cwd=tmp_path, PYTHONPATH=paths)


OTHER_SCALING_RULES = "tasks.frozenset = lambda items: [item for item in items if item is not tasks.C2f]"


@pytest.mark.parametrize("change", ["del tasks.BaseModel.fuse", OTHER_SCALING_RULES])
def test_an_ultralytics_that_cannot_be_patched_fails_clearly_and_only_for_our_models(change, python, tmp_path):
    script = f"""
import sys
from ultralytics import YOLO
from ultralytics.nn import tasks
{change}
sys.path += {[str(CHECKOUT), str(CHECKOUT / "tools")]}
import ultralytics_aclc
print("stock", YOLO("yolo11n.yaml").task)
YOLO("aclc.yaml")
"""
    output = python("-S", "-c", script, cwd=tmp_path, check=False, **WITHOUT_US)
    assert "stock detect" in output and "ACLC cannot work with Ultralytics" in output.splitlines()[-1]


def test_an_install_exposes_three_packages_and_one_copy_of_cfg(python, tmp_path):
    python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=CHECKOUT)
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    top = {name.split("/")[0] for name in names if ".dist-info" not in name}
    assert top == {"gidnet", "smalltargets", "ultralytics_aclc", "ultralytics_aclc.pth", "ultralytics_aclc.start"}
    assert [name for name in names if name.endswith("/aclc.yaml")] == ["smalltargets/cfg/models/aclc.yaml"]
    assert {p.relative_to(CHECKOUT).as_posix() for p in CHECKOUT.glob("gidnet/weights/*.safetensors")} <= set(names)
    script = "from importlib.util import find_spec; print(*filter(find_spec, ['gidnet', 'tools', 'cfg']))"
    assert python("-c", script, cwd=tmp_path).split() == ["gidnet"]
