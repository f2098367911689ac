import shutil
from importlib.util import find_spec

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from ultralytics import YOLO

from smalltargets.errors import InputError
from ultralytics_aclc import SceneDetector
from ultralytics_aclc.scenes import checkpoints
from ultralytics_aclc.scenes.sparse_head import SparseDetector, supports_sparse_head


def require_backend(backend):
    for module in {"openvino": ["onnxscript", "openvino"], "onnx": ["onnxscript", "onnxruntime"]}.get(backend, []):
        if not find_spec(module):
            pytest.skip(f"{module} is not installed")


def get_matched_fraction(expected, actual, pixels=0.05, score=1e-3):
    """The fraction of the expected boxes that the other result has too."""

    def to_table(result):
        boxes = result.boxes if result.obb is None else result.obb
        return np.column_stack([boxes.xyxy / pixels, boxes.conf / score, boxes.cls * 2])

    assert len(expected) >= 3
    return (np.abs(to_table(expected)[:, None] - to_table(actual)).max(2) < 1).any(1).mean()


@pytest.mark.parametrize("backend", ["openvino", "onnx", "torch"])
@pytest.mark.parametrize(
    "config", ["yolo11n.yaml", "yolo11n-obb.yaml", pytest.param("yolo26n.yaml", marks=pytest.mark.slow), "aclc.yaml"]
)
def test_one_tile_gives_what_stock_ultralytics_gives(weights, create_image, config, backend):
    require_backend(backend)
    stock = YOLO(weights(config))
    iou = 1.0 if "obb" in config else 0.7  # Ultralytics only approximates rotated overlap
    detector = SceneDetector(weights(config), backend=backend, half=False, iou=iou)
    assert detector.tile == 128
    for size in [(128, 128), (128, 72), (50, 100)]:
        [expected], actual = (
            stock(create_image(*size), iou=iou, max_det=999, verbose=False),
            detector(create_image(*size)),
        )
        xyxy = (expected.boxes or expected.obb).xyxy  # Ultralytics also keeps boxes that lie wholly in the padding
        expected = expected[((xyxy[:, :2] < torch.tensor(size)) & (xyxy[:, 2:] > 0)).all(1)]
        assert get_matched_fraction(expected, actual) > 0.97
        assert len(actual) == pytest.approx(len(expected), abs=1)
        assert actual.names == expected.names


@pytest.mark.parametrize("backend", ["openvino", "torch"])
@pytest.mark.parametrize("config", ["yolo11n.yaml", "yolo11n-obb.yaml"])
def test_default_precision_keeps_boxes_far_from_the_origin_exact(weights, create_image, config, backend):
    require_backend(backend)
    options = {"backend": backend, "imgsz": 640, "tile": 640, "iou": 1.0}
    exact = SceneDetector(weights(config), half=False, conf=0.35, **options)(create_image(640, 640))
    fast = SceneDetector(weights(config), conf=0.25, **options)(create_image(640, 640))
    assert get_matched_fraction(exact, fast, pixels=0.6, score=0.1) > 0.9


@pytest.mark.parametrize("config", ["aclc-p2.yaml", "yolo26n.yaml", "yolo11n-obb.yaml", "yolo26n-obb.yaml"])
@pytest.mark.parametrize("selected_fraction", [0, 0.05, 1])
def test_the_sparse_head_gives_the_stock_heads_columns(config, selected_fraction):
    torch.manual_seed(0)
    model, images = YOLO(config), torch.rand(2, 3, 64, 96)
    for module in model.model.modules():
        module.momentum = 1.0  # so that the norms fit these images, and every anchor differs
    model.model.train()(images)
    network = checkpoints.load_network(model)
    assert supports_sparse_head(network) and not supports_sparse_head(model.model)  # whose norms are not fused
    [dense], class_count = network(images[:1]), len(network.names)
    logits = dense[4 : 4 + class_count].amax(0).logit()
    min_logit = logits.quantile(1 - selected_fraction) + 1e-3 * (1 - 2 * selected_fraction)
    [columns], [anchors] = SparseDetector(network)(images[:1], min_logit)
    columns[:2] += anchors[:2] + 0.5
    columns[:4] *= anchors[2]
    is_above = columns[4 : 4 + class_count].amax(0).logit() > min_logit
    assert (~is_above).sum() <= len(network.stride)
    torch.testing.assert_close(columns[:, is_above], dense[:, logits > min_logit], atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize(("tile", "imgsz"), [(128, 128), (64, 128), (256, 128)])
def test_a_fitted_window_keeps_the_scale_of_a_tile(weights, create_image, tile, imgsz):
    image, options = create_image(2 * tile, 3 * tile // 2), {"backend": "torch", "half": False, "coarse": False}
    [expected] = YOLO(weights())(image, imgsz=2 * imgsz, iou=0.5, max_det=9999, verbose=False)
    actual = SceneDetector(weights(), tile=tile, imgsz=imgsz, fit=True, **options)(image)
    assert get_matched_fraction(expected, actual) > 0.97


def test_windows_are_fitted_unless_tile_is_given(weights):
    options = ({}, {"tile": 128}, {"fit": False}, {"imgsz": 2048})
    sides = [SceneDetector(weights(), backend="torch", **each).max_side for each in options]
    assert sides == [288, None, None, 2048]


def test_no_cap_applies(weights, create_image):
    result = SceneDetector(weights(), conf=0.001, imgsz=640, tile=640)(create_image(640, 640))
    assert len(result) > 3000


@pytest.mark.parametrize(
    ("export", "backend"),
    [
        ({"format": "onnx", "batch": 2, "simplify": False}, "openvino"),
        ({"format": "onnx", "simplify": False}, "onnx"),
        ({"format": "torchscript"}, "torch"),
    ],
)
def test_exports_give_the_checkpoints_result(weights, create_image, tmp_path, export, backend):
    require_backend(backend)
    exported = YOLO(shutil.copy(weights(), tmp_path)).export(imgsz=128, **export)
    options = {"half": False, "coarse": False, "fit": False, "backend": backend}
    expected = SceneDetector(weights(), **options)(create_image(400, 300))
    assert get_matched_fraction(expected, SceneDetector(exported, **options)(create_image(400, 300))) > 0.97
    with pytest.raises(InputError, match="takes only 128"):
        SceneDetector(exported, imgsz=256, **options)


def test_an_openvino_export_runs(weights, create_image, tmp_path):
    require_backend("openvino")
    from smalltargets.runtimes import import_openvino

    import_openvino()
    exported = YOLO(shutil.copy(weights(), tmp_path)).export(imgsz=128, format="openvino")
    expected = SceneDetector(weights(), half=False, coarse=False, fit=False)(create_image(300, 200))
    assert (
        get_matched_fraction(expected, SceneDetector(exported, half=False, coarse=False)(create_image(300, 200))) > 0.97
    )


def test_a_cap_built_into_an_export_is_worked_around(weights, create_image, tmp_path):
    require_backend("onnx")
    model = YOLO(shutil.copy(weights(), tmp_path))
    exported = model.export(imgsz=256, format="onnx", nms=True, max_det=60, conf=0.25, iou=0.5, simplify=False)
    uncapped = SceneDetector(weights(), imgsz=256, tile=256)(create_image(256, 256))
    assert len(uncapped) > 90
    assert len(SceneDetector(exported, backend="onnx")(create_image(256, 256))) > 0.8 * len(uncapped)


def test_a_dynamic_nms_free_export_accepts_tiles_with_fewer_anchors_than_its_cap(weights, create_image, tmp_path):
    model = YOLO(shutil.copy(weights("yolo26n.yaml"), tmp_path))
    exported = model.export(imgsz=256, format="onnx", nms=False, dynamic=True, simplify=False)
    for options in ({}, {"imgsz": 64}):
        assert len(SceneDetector(exported, backend="onnx", conf=0.001, **options)(create_image(120, 30))) > 0


def test_conversion_is_cached_by_content_and_survives_damage(write_tiny_detector, tmp_path, monkeypatch):
    require_backend("openvino")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    calls, convert = [], checkpoints.to_onnx
    monkeypatch.setattr(checkpoints, "to_onnx", lambda network: calls.append(1) or convert(network))
    path = write_tiny_detector(tmp_path / "best.pt")
    assert SceneDetector(path, device="cpu").backend.startswith("openvino")
    SceneDetector(path, device="cpu")
    assert len(calls) == 1
    [cached] = (tmp_path / "smalltargets").glob("*.onnx")
    cached.write_bytes(cached.read_bytes()[:999])
    SceneDetector(path, device="cpu")
    write_tiny_detector(path, head="OBB")
    assert SceneDetector(path, device="cpu").oriented
    assert len(calls) == 3


def test_a_yolo_object_is_used_and_left_unchanged(weights, create_image):
    model = YOLO(weights())
    before = {key: value.clone() for key, value in model.model.state_dict().items()}
    actual = SceneDetector(model, backend="torch")(create_image(200, 200))
    assert get_matched_fraction(SceneDetector(weights(), backend="torch")(create_image(200, 200)), actual) == 1
    assert all(torch.equal(value, before[key]) for key, value in model.model.state_dict().items())


@pytest.fixture(scope="module")
def detector(weights):
    return SceneDetector(weights())


def test_a_rotated_jpeg_is_seen_as_the_user_sees_it(detector, create_image, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(create_image(300, 200)).save(tmp_path / "turned.jpg", exif=exif)
    upright = np.rot90(cv2.imread(str(tmp_path / "turned.jpg"), cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION), -1)
    result = detector(tmp_path / "turned.jpg")
    assert result.orig_shape == (300, 200)
    assert get_matched_fraction(detector(upright), result) == 1
    with Image.open(tmp_path / "turned.jpg") as image:
        assert detector(image).orig_shape == (300, 200)


@pytest.mark.parametrize("size", [(1, 1), (17, 9), (1000, 3), (129, 128)])
def test_any_size_gives_results_that_plot(detector, create_image, size):
    result = detector(create_image(*size))
    assert result.plot().shape == (size[1], size[0], 3)
    assert (result.boxes.xyxyn >= 0).all()
    assert (result.boxes.xyxyn <= 1).all()


def test_oriented_results_plot_even_when_empty(weights, create_image):
    result = SceneDetector(weights("yolo11n-obb.yaml"), conf=1)(create_image(300, 200))
    assert result.obb.xyxyxyxy.shape == (0, 4, 2)
    assert result.plot().shape == (200, 300, 3)


def test_a_grey_model_takes_colour_and_grey(weights, create_image):
    detector = SceneDetector(weights(channels=1), backend="torch")
    grey = cv2.cvtColor(create_image(128, 128), cv2.COLOR_BGR2GRAY)
    assert get_matched_fraction(detector(grey), detector(create_image(128, 128))) == 1


def test_classes_are_filtered(detector, weights, create_image):
    everything = detector(create_image(128, 128)).boxes.cls
    expected = int(everything[0])
    assert len(SceneDetector(weights(), classes=expected)(create_image(128, 128))) == (everything == expected).sum()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"overlap": 20}, "overlap=20: .* less than or equal to 0.9"),
        ({"tile": 0, "fit": True}, "fit=True needs tiles"),
        ({"tile": 2}, "at least 32"),
        ({"tile": "big"}, "tile=big: .* integer"),
        ({"conf": float("nan")}, "conf=nan"),
        ({"overlab": 0.1}, "did you mean overlap"),
        ({"bands": (0, 1, 2)}, "bands=.* greater than or equal to 1"),
        ({"stretch": (5, 5)}, "low,high"),
        ({"classes": 10}, "the model has 0 to 9"),
        ({"device": "abacus"}, "cannot be used"),
    ],
)
def test_bad_options_are_named(weights, options, message):
    with pytest.raises(InputError, match=message):
        SceneDetector(weights(), **options)


@pytest.mark.parametrize("name", ["best.pt", "best.onnx"])
def test_bad_models_are_named(tmp_path, name):
    with pytest.raises(InputError, match="no such file"):
        SceneDetector(tmp_path / name)
    (tmp_path / name).write_bytes(b"not a model")
    with pytest.raises(InputError, match=name):
        SceneDetector(tmp_path / name)


def test_a_model_that_cannot_be_converted_runs_in_torch(weights, create_image, monkeypatch):
    monkeypatch.setattr(checkpoints, "PLAIN_HEADS", set())
    detector = SceneDetector(YOLO(weights()), device="cpu", iou=0.7)
    assert detector.backend == "torch cpu float32"
    assert get_matched_fraction(YOLO(weights())(create_image(128, 128))[0], detector(create_image(128, 128))) == 1


def test_other_tasks_are_refused():
    with pytest.raises(InputError, match="task is segment"):
        SceneDetector(YOLO("yolo11n-seg.yaml"))
