import json

import cv2
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from ultralytics import YOLO
from ultralytics.nn.tasks import DetectionModel, OBBModel

from smalltargets.config import CFG_DIR
from smalltargets.files import write_text
from smalltargets.io.images import read_image, write_image
from ultralytics_aclc import CAFGM, LCM
from ultralytics_aclc.adapt.distillation import Budget
from ultralytics_aclc.adapt.features import distil_features
from ultralytics_aclc.adapt.gains import fold_gains
from ultralytics_aclc.adapt.replacement import convert_config, create_student, find_replaced_layers, measure_norms
from ultralytics_aclc.cli import main
from ultralytics_aclc.demo import draw_scene

IMAGES = np.stack([draw_scene(np.random.default_rng(seed))[0][:64, :64] for seed in range(12)])
BATCH = torch.from_numpy(IMAGES[..., ::-1].copy()).permute(0, 3, 1, 2) / 255


def create_teacher(config):
    """Random weights, normalised so that every layer passes a signal and stays nearly linear."""
    torch.manual_seed(0)
    teacher = (OBBModel if "obb" in config else DetectionModel)(config, nc=3, verbose=False).eval()
    norms = [module for module in teacher.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:
        torch.nn.init.constant_(norm.weight, 0.5)
    measure_norms(teacher, norms, BATCH, keeps_function=False)
    return teacher


def save_teacher(config, path):
    torch.save(
        {"model": create_teacher(config), "train_args": {"imgsz": 64, "task": "obb" if "obb" in config else "detect"}},
        path,
    )
    return path


@pytest.mark.parametrize(
    "config", ["yolov8s.yaml", "yolo11m.yaml", "yolo26n.yaml", "yolov8n-obb.yaml", "yolo26n-obb.yaml"]
)
def test_every_family_converts_and_gains_fold_exactly(config):
    teacher = create_teacher(config)
    student = create_student(teacher, convert_config(teacher.yaml, "obb" in config)).eval()
    indices = find_replaced_layers(student, teacher)
    assert [type(student.model[index]) for index in indices] == [LCM] * 2 + [CAFGM] * 4
    measure_norms(student, [m for m in student.modules() if isinstance(m, torch.nn.BatchNorm2d)], BATCH[:4], False)
    gains = {
        index: torch.rand(1, teacher.model[index].state_dict()["bn.bias" if index < 6 else "cv2.bn.bias"].numel(), 1, 1)
        + 0.5
        for index in indices
    }
    hooks = [student.model[i].register_forward_hook(lambda _, __, y, gain=gain: y * gain) for i, gain in gains.items()]
    expected = student(BATCH[:1])[1]
    for hook in hooks:
        hook.remove()
    fold_gains(student, gains, BATCH[:1])
    torch.testing.assert_close(
        *(each.get("one2one", each)["boxes"] for each in (student(BATCH[:1])[1], expected)), atol=0.02, rtol=0.01
    )


def test_yolo11n_converts_to_aclc_yaml():
    teacher = create_teacher("yolo11n.yaml")
    converted, published = (
        create_student(teacher, each) for each in (convert_config(teacher.yaml, False), YOLO("aclc.yaml").yaml)
    )
    assert str(converted) == str(published)
    assert not find_replaced_layers(create_student(teacher, YOLO("aclc-p2.yaml").yaml), teacher)


def test_measuring_norms_keeps_the_function_in_training_mode():
    layer, inputs = create_teacher("yolo11n.yaml").model[0], BATCH * 3 - 1
    expected = layer(inputs)
    measure_norms(layer, [layer.bn], inputs, keeps_function=True)
    torch.testing.assert_close(layer.train()(inputs), expected, atol=1e-2, rtol=1e-3)


@pytest.mark.parametrize("config", ["yolo11n.yaml", "yolo26n-obb.yaml"])
def test_the_command_writes_an_ordinary_checkpoint(config, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("ultralytics_aclc.adapt.command._MAX_PASSES", 2)
    for index, image in enumerate(IMAGES):
        write_image(tmp_path / f"images/{index}.png", image)
    words = [
        "adapt",
        f"model={save_teacher(config, tmp_path / 'a.pt')}",
        f"source={tmp_path}/images",
        f"out={tmp_path}/b.pt",
    ]
    main([*words, "--json"])
    report, teacher, adapted = json.loads(capsys.readouterr().out), create_teacher(config), YOLO(tmp_path / "b.pt")
    assert report["after"]["parameters"] < report["before"]["parameters"] and report["held_out"] == 2
    assert (adapted.task, adapted.names) == ("obb" if "obb" in config else "detect", teacher.names)
    assert len(adapted.predict(IMAGES[0], conf=1e-6, verbose=False)[0]) > 0
    with pytest.raises(SystemExit, match="exists"):
        main(words)
    with pytest.raises(SystemExit, match="without ACLC's layers"):
        main(["adapt", f"model={tmp_path}/b.pt", words[2], f"out={tmp_path}/c.pt"])


@pytest.mark.slow
def test_pretrained_weights_keep_their_knowledge(shared, tmp_path):
    teacher = DetectionModel("yolo11n.yaml", verbose=False).eval()
    teacher.load_state_dict(load_file(shared / "data/coco-weights/yolo11n.safetensors"))
    torch.save({"model": teacher, "train_args": {"task": "detect"}}, tmp_path / "a.pt")
    paths = sorted((shared / "data/VisDrone2019-DET-val/images").iterdir())[::20]
    images = [cv2.resize(read_image(path), (320, 192)) for path in paths]
    for index, image in enumerate(images[4:]):
        write_image(tmp_path / f"images/{index}.jpg", image)
        write_text(tmp_path / f"labels/{index}.txt", "0 0.5 0.5 0.1 0.1")
    write_text(tmp_path / "data.yaml", "train: images\nval: images\nnc: 80\n")
    held_out, errors = torch.from_numpy(np.stack(images[:4])).permute(0, 3, 1, 2).flip(1) / 255, []

    def measure_and_stop(trainer):
        actual, expected = (model.eval()(held_out)[1]["boxes"] for model in (trainer.model, teacher))
        errors.append(((actual - expected).var() / expected.var((0, 2)).mean()).item())
        raise InterruptedError

    for steps in (0, 30):
        write_text(
            config := tmp_path / "mine.yaml", (CFG_DIR / "models/aclc.yaml").read_text() + f"adapt_steps: {steps}"
        )
        (model := YOLO(config)).add_callback("on_pretrain_routine_end", measure_and_stop)
        with pytest.raises(InterruptedError):
            model.train(
                data=tmp_path / "data.yaml",
                pretrained=tmp_path / "a.pt",
                imgsz=160,
                workers=0,
                plots=False,
                project=tmp_path,
            )
    assert errors[1] < 0.6 * errors[0]


@pytest.mark.slow
def test_another_layout_learns_the_teachers_features(shared):
    paths = sorted((shared / "data/VisDrone2019-DET-val/images").iterdir())[::40]
    held_out = np.stack([cv2.resize(read_image(path), (224, 128))[..., ::-1] for path in paths[:4]])
    batch = torch.from_numpy(held_out).permute(0, 3, 1, 2) / 255
    torch.manual_seed(0)
    teacher = DetectionModel("yolo11n.yaml", verbose=False).eval()
    teacher.load_state_dict(load_file(shared / "data/coco-weights/yolo11n.safetensors"))
    student = create_student(teacher, YOLO("aclc-p2.yaml").yaml)

    def measure_unexplained_variance():
        """Of the teacher's stride-8 stage, by the best linear map from the student's."""
        with torch.no_grad():
            own, other = (model.model[:5](batch).movedim(1, -1).flatten(0, 2) for model in (student.train(), teacher))
        own = torch.nn.functional.pad(own, (0, 1), value=1)
        return (own @ torch.linalg.lstsq(own, other, driver="gelsd").solution - other).var() / other.var(0).mean()

    before = measure_unexplained_variance()
    distil_features(student, teacher, paths[4:], 96, Budget(40), 0)
    assert torch.equal(student.model[1].conv.weight, teacher.model[1].conv.weight)
    assert measure_unexplained_variance() < 0.95 * before
