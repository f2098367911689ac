"""Generated inputs in the layouts that the commands read."""

import cv2
import numpy as np

from gidnet.demo import add_sensor_noise, add_target, generate_clouds
from smalltargets.files import write_bytes, write_text
from smalltargets.formats import coco, dota, visdrone
from smalltargets.io.images import write_image
from smalltargets.objects import Objects
from ultralytics_aclc.demo import draw_scene


def demo_mosaic(columns, rows, seed):
    """Scenes of aerial-demo.yaml that no model has trained on, side by side, with their objects."""
    random = np.random.default_rng(1000 + seed)
    cells = [[draw_scene(random) for _ in range(columns)] for _ in range(rows)]
    objects = [
        scene_objects.with_coords(scene_objects.xyxy + np.array([column, row] * 2) * len(pixels))
        for row, line in enumerate(cells)
        for column, (pixels, scene_objects) in enumerate(line)
    ]
    return np.vstack([np.hstack([pixels for pixels, _ in line]) for line in cells]), Objects.concatenate(objects)


def write_coco_model(data, path):
    """A checkpoint of the COCO YOLO11n whose state dict is in `data`."""
    import torch
    from safetensors.torch import load_file
    from ultralytics.nn.tasks import DetectionModel
    from ultralytics.utils import ROOT, YAML

    network = DetectionModel("yolo11n.yaml", verbose=False).eval()
    network.load_state_dict(load_file(data / "coco-weights/yolo11n.safetensors"))
    network.names = YAML.load(ROOT / "cfg/datasets/coco.yaml")["names"]
    torch.save({"model": network, "train_args": {"imgsz": 640, "task": "detect"}}, path)
    return path


def infrared_frame(rng, height, width):
    """A frame with one target, and its mask."""
    frame, mask = generate_clouds(rng, height, width), np.zeros((height, width), np.uint8)
    mask[:100, :100] = 255 * add_target(frame[:100, :100], *rng.uniform(10, 90, 2))
    return add_sensor_noise(frame, rng), mask


def write_aerial(directory, count):
    """`count` scenes of 1344x768 as VisDrone and as DOTA, a fifth of them in val, and results for that fifth."""
    rng, (image, objects) = np.random.default_rng(7), demo_mosaic(7, 4, seed=77)
    jpeg, boxes = cv2.imencode(".jpg", image)[1].tobytes(), objects.xywh
    labels = {
        "visdrone": "".join(f"{x:.0f},{y:.0f},{w:.0f},{h:.0f},1,4,0,0\n" for x, y, w, h in boxes),
        "dota": dota.format_labels(objects.with_coords(objects.corners), dota.NAMES["1.0"]),
    }
    scene_objects = {}
    for number in range(count):
        name, split = f"{number:07}_1", "train" if number % 5 else "val"
        for kind, label_directory in (("visdrone", "annotations"), ("dota", "labelTxt")):
            write_bytes(directory / kind / split / "images" / f"{name}.jpg", jpeg)
            write_text(directory / kind / split / label_directory / f"{name}.txt", labels[kind])
        if split == "val":
            shifted = objects.xyxy + np.tile(rng.normal(0, 2, (len(objects), 2)), 2)
            scene_objects[name] = Objects(shifted, objects.classes, rng.random(len(objects)))
    visdrone.write_results(directory / "visdrone-results", scene_objects)
    coco.write_results(directory / "results.json", scene_objects)
    oriented = {name: each.with_coords(each.corners) for name, each in scene_objects.items()}
    dota.write_results(directory / "dota-results", oriented, dota.NAMES["1.0"], task=1)


def write_infrared(directory, count):
    """A set of `count` frames of 384x288, `count` more that all differ in size, and a video of 5 x `count`."""
    rng = np.random.default_rng(7)
    for number in range(count):
        frame, mask = infrared_frame(rng, 288, 384)
        write_image(directory / "infrared/images" / f"{number}.png", frame)
        write_image(directory / "infrared/masks" / f"{number}.png", mask)
        write_image(directory / "sizes" / f"{number}.png", frame[: rng.integers(150, 289), : rng.integers(200, 385)])
    sky = generate_clouds(rng, 288, 384)
    video = cv2.VideoWriter(str(directory / "video.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 25, (384, 288), False)
    for number in range(5 * count):
        add_target((frame := sky.copy())[:100, :100], 50 + 30 * np.cos(number / 20), 50 + 30 * np.sin(number / 20))
        video.write(frame.clip(0, 255).astype(np.uint8))
    video.release()
