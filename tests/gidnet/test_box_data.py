import json
from pathlib import Path

import cv2
import numpy as np
import pytest

from gidnet.data.datasets import find_dataset
from gidnet.training.splits import split_training_clips
from smalltargets.errors import InputError
from smalltargets.files import write_text
from smalltargets.io.images import write_image

WIDTH, HEIGHT = 80, 64
BOXES_XYWH = [[(8, 16, 8, 4)], [], [(12, 16, 8, 4), (40, 32, 4, 8)]]  # by frame, with pixels from 0
EXPECTED = [[[x, y, x + width, y + height] for x, y, width, height in boxes] for boxes in BOXES_XYWH]
MOT = "".join(
    f"{number},{track},{x + 1},{y + 1},{width},{height},1,1,1\n"
    for number, boxes in enumerate(BOXES_XYWH, 1)
    for track, (x, y, width, height) in enumerate(boxes, 1)
)
IMAGE = np.zeros((HEIGHT, WIDTH), np.uint8)


def write_images(pattern, first=1):
    for index in range(len(BOXES_XYWH)):
        write_image(Path(pattern.format(index + first)), IMAGE)


def write_video(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    video = cv2.VideoWriter(path, cv2.VideoWriter.fourcc(*"MJPG"), 10, (WIDTH, HEIGHT), isColor=False)
    for _ in BOXES_XYWH:
        video.write(IMAGE)
    video.release()


def write_yolo(pattern, first=1):
    for index, boxes in enumerate(BOXES_XYWH):
        rows = [f"3 {(x + w / 2) / WIDTH} {(y + h / 2) / HEIGHT} {w / WIDTH} {h / HEIGHT}\n" for x, y, w, h in boxes]
        if rows:
            write_text(Path(pattern.format(index + first)), "".join(rows))


def write_coco(path, pattern, first=1, keys=("annotations", "file_name")):
    images = [{"id": 7 + index, keys[1]: pattern.format(index + first)} for index in range(len(BOXES_XYWH))]
    boxes = [{"image_id": 7 + i, "category_id": 1, "bbox": box} for i, each in enumerate(BOXES_XYWH) for box in each]
    write_text(Path(path), json.dumps({"images": images, keys[0]: boxes, "categories": [{"id": 1, "name": "uav"}]}))


def write_mot(path, text=MOT):
    write_text(Path(path), text)


def read_boxes(split="train"):
    clips = find_dataset(Path("d")).splits[split]
    return [frame.truth.xyxy.round(6).tolist() for clip in clips for frame in clip.read_frames()]


LAYOUTS = {
    "video, MOT": lambda: (write_video("d/videos/a.avi"), write_mot("d/labels/A.TXT")),
    "video, MOT beside it": lambda: (write_video("d/test_1.avi"), write_mot("d/test_1.txt")),
    "video, CVAT's MOT": lambda: (
        write_video("d/a.avi"),
        write_mot("d/gt/gt.txt"),
        write_mot("d/gt/labels.txt", "uav"),
    ),
    "video, Ultralytics' YOLO": lambda: (write_video("d/videos/a_2.avi"), write_yolo("d/labels/a_2_{}.txt")),
    "video, CVAT's YOLO": lambda: (write_video("d/videos/a.avi"), write_yolo("d/labels/a/frame_{:06}.txt", 0)),
    "video, COCO": lambda: (write_video("d/videos/a.avi"), write_coco("d/annotations/x.json", "frame_{:06}.PNG", 0)),
    "MOTChallenge": lambda: (
        write_images("d/s/img1/{}.png", 9),
        write_mot("d/s/gt/gt.txt"),
        write_mot("d/s/det/det.txt"),
    ),
    "sequence, MOT": lambda: (write_images("d/images/s/{}.png"), write_mot("d/labels/s.txt")),
    "images, MOT": lambda: (write_images("d/images/{}.png"), write_mot("d/gt.txt")),
    "images, YOLO": lambda: (
        write_images("d/Images/{}.PNG"),
        write_yolo("d/labels/{}.txt"),
        write_mot("d/classes.txt", "a"),
    ),
    "YOLO beside the images": lambda: (write_images("d/{}.png"), write_yolo("d/{}.txt")),
    "Roboflow's YOLO": lambda: (write_images("d/train/images/{}.png"), write_yolo("d/train/labels/{}.txt")),
    "images, COCO": lambda: (write_images("d/images/{}.png"), write_coco("d/annotations.json", "C:\\x\\{}.png")),
    "HIT-UAV": lambda: (
        write_images("d/train/{}.png"),
        write_coco("d/annotations/train.json", "{}.png", 1, ("annotation", "filename")),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_boxes(layout):
    LAYOUTS[layout]()
    assert read_boxes() == EXPECTED


@pytest.mark.parametrize(
    "convert",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", "\t"),
        lambda text: "Frame, ID, bb_left, bb_top, w, h\n" + text.replace(",1,1,1\n", "\n"),
    ],
)
def test_mot_files_as_users_save_them(convert):
    write_video("d/a.avi")
    write_mot("d/a.txt", convert(MOT))
    assert read_boxes() == EXPECTED


def test_unconsidered_and_crowd_boxes_are_ignored_regions():
    write_video("d/a.avi")
    write_mot("d/a.txt", "1,1,11,11,4,4,0\n")
    write_image(Path("e/a.png"), IMAGE)
    annotation = {"image_id": 1, "bbox": [10, 10, 4, 4], "iscrowd": 1}
    write_text(Path("e/a.json"), json.dumps({"images": [{"id": 1, "file_name": "a.png"}], "annotations": [annotation]}))
    for directory in "de":
        boxes = next(find_dataset(Path(directory)).splits["train"][0].read_frames()).truth
        assert (boxes.xyxy.tolist(), boxes.ignored_xyxy.tolist()) == ([], [[10, 10, 14, 14]])


def test_splits_come_from_lists_directories_or_coco_file_names():
    for name in "ab":
        write_video(f"d/videos/{name}.avi")
        write_mot(f"d/labels/{name}.txt")
    write_text(Path("d/train.txt"), "a.avi\n")
    write_text(Path("d/test.txt"), "B\n")
    for split in ("train", "valid"):
        write_images(f"e/{split}/{{}}.png")
        write_coco(f"e/{split}/_annotations.coco.json", "{}.png")
        write_images(f"f/images/{split}_{{}}.png")
        write_coco(f"f/annotations/instances_{split}2017.json", f"{split}_{{}}.png")
    names = {d: {split: clips[0].name for split, clips in find_dataset(Path(d)).splits.items()} for d in "def"}
    assert names == {
        "d": {"train": "a", "test": "b"},
        "e": {"train": "train/1", "val": "valid/1"},
        "f": {"train": "train_1", "val": "valid_1"},
    }


def test_a_directory_without_labels_is_target_free():
    write_images("d/{}.png")
    assert read_boxes() == [[], [], []]


@pytest.mark.parametrize(
    ("write_files", "message"),
    [
        (
            lambda: (write_video("d/a.avi"), write_mot("d/a.txt", "0,1,5,5,4,4\n")),
            r"a.txt:1: MOT numbers frames from 1",
        ),
        (
            lambda: (write_video("d/a.avi"), write_mot("d/a.txt", "9,1,5,5,4,4\n")),
            "3 frames, but its labels reach frame 9",
        ),
        (lambda: (write_video("d/a.avi"), write_mot("d/a.txt", "1,1,500,5,4,4\n")), "another frame size"),
        (lambda: (write_video("d/a.avi"), write_mot("d/a.txt", "1,1,5,5,x,4\n")), "'x' is not a number"),
        (lambda: (write_video("d/a.avi"), write_mot("d/b.txt")), "b.txt matches no image or video"),
        (lambda: (write_video("d/a.avi"), write_video("d/b.avi"), write_mot("d/a.txt")), "b.avi has no label file"),
        (lambda: (write_images("d/{}.png"), write_mot("d/1.xml", "<a/>")), "1.xml is in no supported format"),
        (lambda: (write_images("d/images/{}.png"), write_images("d/truth/{}.png")), "has no labels"),
        (lambda: (write_images("d/{}.png"), write_coco("d/a.json", "x{}.png")), "x1.png must name one image"),
        (lambda: (write_images("d/{}.png"), *(write_coco(f"d/{s}.json", "{}.png") for s in ("train", "test"))), "both"),
    ],
)
def test_labels_that_cannot_be_used_are_refused(write_files, message):
    write_files()
    with pytest.raises(InputError, match=message):
        read_boxes()


def write_recording(pattern, seed, frame_count=10):
    scene = cv2.resize(np.random.default_rng(seed).integers(0, 255, (4, 5), np.uint8), (WIDTH + frame_count, HEIGHT))
    for index in range(frame_count):
        write_image(Path(pattern.format(index)), scene[:, index : index + WIDTH])


@pytest.mark.parametrize("pattern", ["d/clip{seed}_{{:03}}.png", "d/{seed}/frame{{}}.png"])
def test_the_hold_out_keeps_sequences_whole(pattern):
    for seed in range(6):
        write_recording(pattern.format(seed=seed), seed)
    write_text(Path(pattern.format(seed=0).format(0)).with_suffix(".txt"), "0 0.5 0.5 0.1 0.1\n")
    for fraction, held_out_count in ((0.1, 10), (0.4, 20)):
        train_clips, val_clips = split_training_clips(Path("d"), fraction)
        assert (len(train_clips), len(val_clips)) == (60 - held_out_count, held_out_count)
        assert not {clip.name[:5] for clip in train_clips} & {clip.name[:5] for clip in val_clips}


def test_one_recording_is_not_divided_but_unrelated_numbered_images_are():
    write_recording("d/{:04}.png", 0, frame_count=20)
    for seed in range(20):
        write_recording(f"e/{seed:04}.png", seed, frame_count=1)
    recording, unrelated = (len(split_training_clips(Path(directory), 0.2)[1]) for directory in "de")
    assert recording == 0 and 3 <= unrelated <= 5


@pytest.mark.parametrize("rows", ["b", "./images/b/1.png\nimages\\b\\2.png\n/old/images/b/3.PNG"])
def test_a_list_names_frames_by_directory_or_by_path(rows):
    for name in "ab":
        write_images(f"d/images/{name}/{{}}.png")
    write_yolo("d/labels/b/{}.txt")
    write_text(Path("d/train.txt"), rows)
    assert read_boxes() == EXPECTED
    write_text(Path("d/train.txt"), "1.png")
    with pytest.raises(InputError, match="matches 2 files"):
        read_boxes()


def test_reports_inside_the_data_directory_are_not_data():
    LAYOUTS["images, YOLO"]()
    write_image(Path("d/runs/val/curves.png"), IMAGE)
    write_text(Path("d/runs/val/score.json"), '{"images": 3}')
    assert read_boxes() == EXPECTED


def test_a_data_yaml_decides_the_splits():
    for name in ("monday", "tuesday"):
        write_images(f"d/{name}/images/{{}}.png")
        write_yolo(f"d/{name}/labels/{{}}.txt")
    write_text(Path("d/data.yaml"), "train: monday/images\ntest: ../tuesday/images\nnames: [drone]\n")
    splits = find_dataset(Path("d")).splits
    assert {split: {clip.name[:6] for clip in clips} for split, clips in splits.items()} == {
        "train": {"monday"},
        "test": {"tuesda"},
    }


def test_an_unmatched_label_file_named_like_a_list_is_refused():
    LAYOUTS["images, YOLO"]()
    write_text(Path("d/labels/test_7.txt"), "0 0.5 0.5 0.1 0.1\n")
    with pytest.raises(InputError, match=r"test_7\.txt matches no image"):
        find_dataset(Path("d"))
