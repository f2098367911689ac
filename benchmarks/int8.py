"""INT8 against fp32 in OpenVINO: speed side by side, and accuracy on test lists after calibration on training ones."""

import os
from functools import partial
from pathlib import Path

os.environ.update(YOLO_VERBOSE="false", YOLO_OFFLINE="true")

from gidnet_accuracy import count_boxes, run_val
from timing import Comparison, run_comparisons, time_in_turns

from gidnet import Detector
from gidnet.checkpoint import resolve_weights
from gidnet.data.datasets import find_dataset
from gidnet.export import export_model
from smalltargets.io.images import read_image
from smalltargets.io.sources import find_sources
from smalltargets.runtimes import import_openvino
from ultralytics_aclc import SceneDetector, val_scenes

SAMPLE = Path(__file__).resolve().parents[1] / "docs/thermal-sample.jpg"


def compare_gidnet(data):
    splits = {name: find_dataset(data / name).splits["train"] for name in ("Halmstad", "SIRST")}
    sources = [str(clip.source.files[0]) for clips in splits.values() for clip in clips[:: len(clips) // 24]]
    export_model(resolve_weights(None), "openvino", Path("int8.xml"), int8_sources=sources)
    detectors = {weights: Detector(weights, device="cpu", precision="fp32") for weights in ("gidnet-n", "int8.xml")}
    frame = next(find_sources([str(data / "thermal-video")])[0].read_frames()).pixels
    seconds = time_in_turns({name: partial(detector, frame) for name, detector in detectors.items()})
    metrics = [count_boxes(detector, data / "Halmstad").compute_metrics(0.5) for detector in detectors.values()]
    hit_rates = (f"{each['hit_rate']:.1f}% at {each['false_alarms_per_frame']:.2f}" for each in metrics)
    ious = (run_val(data / "SIRST", "--weights", weights, "--size", "256")[0] for weights in detectors)
    remark = f"Halmstad {' and '.join(hit_rates)}; SIRST IoU {' and '.join(ious)}"
    return Comparison("`gidnet-n` INT8, 640x512", "fp32", *seconds.values(), remark)


def compare_aclc(data_yaml):
    import_openvino()
    from ultralytics import YOLO

    options = ({}, {"quantize": 8, "data": data_yaml, "split": "train"})
    exports = [YOLO("aclc-thermal.pt").export(format="openvino", dynamic=True, **each) for each in options]
    image = read_image(SAMPLE)
    seconds = time_in_turns({path: partial(SceneDetector(path, half=False), image) for path in exports})
    scores = [val_scenes(path, data_yaml, split="test", half=False, progress=False)["coco"] for path in exports]
    remark = "; ".join(f"{key} {scores[0][key]:.1f} and {scores[1][key]:.1f}" for key in ("mAP50", "mAP"))
    return Comparison("`aclc-thermal.pt` INT8, 640x512", "fp32 export", *seconds.values(), remark)


def compare(args):
    yield compare_gidnet(args.data)
    if args.hit_uav:
        yield compare_aclc(args.hit_uav)


if __name__ == "__main__":
    run_comparisons(__doc__, compare)
