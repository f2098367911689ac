"""Our YAMLs, and our layers and options in other YAMLs."""

from copy import deepcopy

import pytest
import torch
import yaml
from ultralytics import YOLO
from ultralytics.cfg import get_cfg
from ultralytics.nn import tasks
from ultralytics.nn.autobackend import AutoBackend
from ultralytics.nn.tasks import DetectionModel, OBBModel, load_checkpoint, yaml_model_load
from ultralytics.utils.torch_utils import get_flops, get_num_params

from smalltargets.errors import InputError
from ultralytics_aclc import CAFGM, CEM, LCM, SimAM
from ultralytics_aclc.assigner import SparseAssigner


def build(name, kind=DetectionModel, nc=3, **lines):
    torch.manual_seed(0)
    model = kind({**tasks.yaml_model_load(name), **lines}, nc=nc, verbose=False)
    model.args = get_cfg()
    return model


@pytest.mark.parametrize(("name", "millions", "gflops"), [("aclc.yaml", 2.21, 5.27), ("aclc-literal.yaml", 2.16, 5.77)])
def test_parameter_counts_match_the_docs(name, millions, gflops):
    model = build(name, nc=15)
    assert (get_num_params(model) / 1e6, get_flops(model)) == pytest.approx((millions, gflops), abs=0.02)


@pytest.mark.parametrize("classes", [1, 20])
def test_p2_stays_within_the_flops_of_yolo11n(classes):
    model = build("aclc-p2.yaml", nc=classes)
    assert model.stride.tolist() == [4, 8, 16, 32]
    assert get_flops(model) <= get_flops(build("yolo11n.yaml", nc=classes))


@pytest.mark.parametrize("variant", ["", "-p2", "-obb", "-literal"])
@pytest.mark.parametrize(
    ("scale", "stem", "repeats"), [("", 16, 1), ("-s", 32, 1), ("-m", 64, 1), ("-l", 64, 2), ("-x", 96, 2)]
)
def test_every_name_gives_its_scale(variant, scale, stem, repeats):
    with torch.device("meta"):
        layers, _ = tasks.parse_model(tasks.yaml_model_load(f"aclc{scale}{variant}.yaml"), 3, verbose=False)
    assert layers[0].conv.out_channels == stem
    assert {len(layer.m) for layer in layers if isinstance(layer, CAFGM)} == {repeats}


def test_a_users_file_of_the_same_name_wins(tmp_path, monkeypatch):
    model = tasks.yaml_model_load("aclc.yaml")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "aclc.yaml").write_text(yaml.safe_dump({**model, "inner_ciou": 0.7}))
    assert tasks.yaml_model_load("aclc-s.yaml").items() >= {"inner_ciou": 0.7, "scale": "s"}.items()
    with pytest.raises(FileNotFoundError):
        YOLO("missing/aclc.yaml")


@pytest.mark.parametrize("family", ["yolov8", "yolo11", "yolo26"])
def test_layers_scale_in_a_users_yaml(family, tmp_path, random_batch):
    stock, design = build(f"{family}s.yaml"), tasks.yaml_model_load(f"{family}s.yaml")
    design["backbone"][3][2] = "LCM"
    design["backbone"][4][2:] = "CAFGM", design["backbone"][4][3][:1]
    *neck, head = design["head"]
    (p3, p4, p5), end = head[0], len(design["backbone"]) + len(neck)
    neck += [[p3, 1, "CEM", []], [p4, 6, "CEM", [512, 8]], [p5, 1, "SimAM", [1024]], [-1, 1, "SimAM", [0.01]]]
    design["head"] = [*neck, [[end, end + 1, end + 3], *head[1:]]]
    (path := tmp_path / f"{family}s-mine.yaml").write_text(yaml.safe_dump(design))

    model = YOLO(path).model
    layers = model.model
    assert type(layers[3]) is LCM and layers[3].conv[1].conv.out_channels == stock.model[3].conv.out_channels
    assert layers[4].cv2.conv.out_channels == stock.model[4].cv2.conv.out_channels
    assert len(layers[4].m) == len(stock.model[4].m)
    assert type(layers[end]) is CEM and layers[end].excite[0].in_features == 128
    assert [cem.excite[0].weight.shape for cem in layers[end + 1]] == [(32, 256)] * (2 if family == "yolov8" else 3)
    assert type(layers[end + 2]) is SimAM and (layers[end + 2].lam, layers[end + 3].lam) == (1e-4, 0.01)
    model.args = get_cfg()
    assert model(random_batch())[0].isfinite().all()


def test_pretrained_yolo11n_fills_every_unchanged_layer():
    source, model = build("yolo11n.yaml"), build("aclc.yaml")
    for tensor in source.state_dict().values():
        tensor.add_(1)
    model.load(source, verbose=False)
    for index in set(range(24)) - {3, 5, 13, 16, 19, 22}:
        torch.testing.assert_close(model.model[index].state_dict(), source.model[index].state_dict())


@pytest.mark.parametrize("name", ["yolov8n.yaml", "yolo11n.yaml", "yolo26n.yaml"])
def test_one_line_changes_the_box_loss_and_nothing_else(name, random_batch):
    batch = random_batch(side=128)
    stock = build(name)(batch)[0]
    torch.testing.assert_close(build(name, inner_ciou=1)(batch)[0], stock)
    changed = [
        build(name, **line)(batch)[0] for line in ({"inner_ciou": 0.05}, {"box_loss": "SIoU"}, {"box_loss": "diou"})
    ]
    assert len({loss[0].item() for loss in (stock, *changed)}) == 4
    assert all(torch.equal(loss[1:], stock[1:]) for loss in changed)


@pytest.mark.parametrize("name", ["yolo11n.yaml", "yolo26n.yaml", "yolo11n-obb.yaml", "yolo26n-obb.yaml"])
def test_one_line_turns_on_the_sparse_assigner(name, random_batch):
    kind, batch = OBBModel if "obb" in name else DetectionModel, random_batch(side=128, oriented="obb" in name)
    model = build(name, kind, assigner="sparse")
    torch.testing.assert_close(model(batch)[0], build(name, kind)(batch)[0], rtol=1e-3, atol=1e-4)
    parts = [getattr(model.criterion, side, model.criterion) for side in ("one2many", "one2one")]
    assert all(type(part.assigner) is SparseAssigner for part in parts)


def test_other_tasks_keep_their_own_assigner():
    criterion = build("yolo11n-pose.yaml", tasks.PoseModel, assigner="sparse", inner_ciou=1.2).init_criterion()
    stock = build("yolo11n-pose.yaml", tasks.PoseModel).init_criterion()
    assert type(getattr(criterion.assigner, "dense", criterion.assigner)) is type(stock.assigner)
    assert criterion.bbox_loss.ratio == 1.2


@pytest.mark.parametrize(
    "line",
    [{"inner_ciou": v} for v in (0, -1, True, "1,2", float("nan"))]
    + [{"box_loss": "eiou"}, {"box_loss": "siou", "inner_ciou": 1.2}, {"assigner": "fast"}, {"fast_cpu": "maybe"}],
)
def test_an_invalid_line_is_named(line):
    with pytest.raises(InputError, match=next(iter(line))):
        build("yolo11n.yaml", **line)


def test_oriented_boxes_refuse_inner_ciou():
    with pytest.raises(InputError, match="ProbIoU"):
        build("aclc-obb.yaml", OBBModel, inner_ciou=1.2).init_criterion()


def with_live_statistics(model):
    """An untrained network's signal dies away in eval mode, which would hide any difference."""
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 1.0
            torch.nn.init.normal_(norm.bias, 1, 0.2)
    model.train()(torch.rand(4, 3, 128, 128))
    return model.eval()


@pytest.mark.parametrize("name", ["aclc.yaml", "aclc-p2.yaml", "aclc-obb.yaml", "aclc-literal.yaml", "aclc-l-p2.yaml"])
def test_fusing_leaves_the_outputs_unchanged(name):
    model = with_live_statistics(build(name, OBBModel if "obb" in name else DetectionModel)).double()
    images = torch.rand(2, 3, 96, 160, dtype=torch.double)
    fused = deepcopy(model).fuse(verbose=False).fuse(verbose=False)
    assert [type(layer) for layer in fused.model] != [type(layer) for layer in model.model]
    with torch.no_grad():
        torch.testing.assert_close(fused(images)[0], model(images)[0])
        assert not torch.allclose(*model(images)[0], atol=0.01)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("aclc", "onnx"),
        ("aclc-p2", "onnx"),
        ("aclc-obb", "onnx"),
        ("aclc", "openvino"),
        ("aclc-p2", "openvino"),
        ("aclc-obb", "openvino"),
        ("aclc", "torchscript"),
    ],
)
def test_exports_match_pytorch_at_two_batch_and_image_sizes(name, form, tmp_path, monkeypatch):
    from smalltargets.runtimes import import_openvino

    monkeypatch.chdir(tmp_path)
    yolo = YOLO(f"{name}.yaml")
    model = with_live_statistics(yolo.model)
    openvino = import_openvino() if form == "openvino" else None
    path = yolo.export(format=form, dynamic=True, imgsz=64)
    if openvino:
        run = openvino.compile_model(f"{path}/{name}.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    elif form == "onnx":
        session = pytest.importorskip("onnxruntime").InferenceSession(path)
        run = lambda images: session.run(None, {"images": images})  # noqa: E731
    else:
        backend = AutoBackend(path, verbose=False)
        run = lambda images: [backend(torch.from_numpy(images))]  # noqa: E731
    for shape in ((1, 3, 64, 64), (3, 3, 160, 96)):
        images = torch.rand(shape)
        with torch.no_grad():
            torch.testing.assert_close(torch.as_tensor(run(images.numpy())[0]), model(images)[0], rtol=1e-3, atol=0.02)


@pytest.mark.parametrize("name", ["yolov8n.yaml", "yolo11n.yaml", "yolo26n.yaml"])
def test_replacing_every_block_keeps_the_stock_head(name, tmp_path):
    def get_head_shapes(model):
        return {key: value.shape for key, value in model.model[-1].state_dict().items()}

    config = yaml_model_load(name)
    for row in config["backbone"] + config["head"]:
        if row[2] in ("C2f", "C3k2"):
            row[2:] = "CAFGM", row[3][:1]
    assert get_head_shapes(DetectionModel(config, verbose=False)) == get_head_shapes(
        DetectionModel(name, verbose=False)
    )

    released = DetectionModel(config | {"light_head": False}, verbose=False)  # as release 0.1 built and saved it
    del released.yaml["light_head"]
    torch.save({"model": released}, tmp_path / "old.pt")
    stored_config = load_checkpoint(tmp_path / "old.pt")[0].yaml
    assert get_head_shapes(DetectionModel(stored_config, verbose=False)) == get_head_shapes(released)
