"""Commands and the API turn off the libraries' telemetry without help from the user's environment."""

import os
import subprocess
import sys

import pytest

# Any network call exits at once. ONNX Runtime uploads from native code, so its import is checked instead.
AUDIT_HOOK = """
import os, sys
def audit(event, arguments):
    imports_onnxruntime = event == "import" and arguments[0] == "onnxruntime"
    if event in ("socket.connect", "socket.getaddrinfo", "urllib.Request") or (
        imports_onnxruntime and os.environ.get("ORT_DISABLE_TELEMETRY") != "1"
    ):
        print(event, arguments[0], file=sys.stderr, flush=True)
        os._exit(3)
sys.addaudithook(audit)
"""
SCRIPTS = {
    "gidnet-onnx": """
import gidnet
gidnet.Detector(backend="onnx")
assert "onnxruntime" in sys.modules
""",
    "scenes-onnx": """
from ultralytics_aclc import SceneDetector
SceneDetector("best.pt", backend="onnx")
assert "onnxruntime" in sys.modules
""",
    "scenes-openvino-export-through-ultralytics": """
from ultralytics_aclc import SceneDetector
SceneDetector("best_openvino_model", backend="torch", device="cpu")
assert "openvino" in sys.modules and "openvino_telemetry" not in sys.modules
""",
    "compare": """
import ultralytics_aclc.compare.__main__
from ultralytics.utils import SETTINGS, events
assert SETTINGS["sync"] and not events.events.enabled
""",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_telemetry_is_off(directory, name):
    if "openvino" in name:
        from ultralytics import YOLO

        from smalltargets.runtimes import import_openvino

        import_openvino()
        YOLO("best.pt").export(format="openvino")
    opt_outs = ("YOLO_OFFLINE", "ORT_DISABLE_TELEMETRY", "CI", "PYTEST_CURRENT_TEST")
    environment = {key: value for key, value in os.environ.items() if key not in opt_outs}
    environment["YOLO_CONFIG_DIR"] = str(directory)
    command = [sys.executable, "-c", AUDIT_HOOK + SCRIPTS[name]]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=180)
    assert process.returncode == 0, process.stderr
