import pytest

from smalltargets import distributed
from smalltargets.errors import InputError
from smalltargets.runtimes import selection
from smalltargets.runtimes.devices import select_device

ALL_MODULES = {"openvino", "onnxruntime", "onnxscript"}


@pytest.mark.parametrize(
    ("model_format", "device", "uses_bf16", "installed", "expected"),
    [
        ("checkpoint", "cpu", True, ALL_MODULES, "openvino"),
        ("checkpoint", 0, True, ALL_MODULES, "torch"),
        ("checkpoint", "cpu", False, ALL_MODULES - {"openvino"}, "onnx"),
        ("checkpoint", "cpu", True, ALL_MODULES - {"openvino"}, "torch"),
        ("checkpoint", "cpu", False, ALL_MODULES - {"onnxscript"}, "torch"),
        ("onnx", "cpu", True, {"onnxruntime"}, "onnx"),
        ("other", "cpu", False, ALL_MODULES, "torch"),
    ],
)
def test_auto_selects_the_fastest_installed_backend(monkeypatch, model_format, device, uses_bf16, installed, expected):
    monkeypatch.setattr(selection, "find_spec", installed.__contains__)
    assert selection.select_backend("auto", model_format, device, uses_bf16) == expected


@pytest.mark.parametrize(
    ("backend", "model_format", "device", "message"),
    [("onnx", "onnx", 0, "runs on the CPU"), ("onnx", "openvino", None, "cannot run"), ("tvm", "onnx", None, "one of")],
)
def test_impossible_backends_are_refused(backend, model_format, device, message):
    with pytest.raises(InputError, match=message):
        selection.select_backend(backend, model_format, device, uses_bf16=False)


@pytest.mark.parametrize("name", [99, "99", "cuda:99", "gpu"])
def test_unavailable_devices_are_refused(name):
    with pytest.raises(InputError, match=f"device={name} cannot be used"):
        select_device(name)


def test_world_size_without_rank_means_a_single_process(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.delenv("RANK", raising=False)
    assert (distributed.get_rank(), distributed.get_world_size(), distributed.gather_objects("a")) == (0, 1, ["a"])
