"""Pairing the images and videos under a directory with their MOT, YOLO or COCO boxes."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PureWindowsPath

from gidnet.data.clips import BoxReader, Clip, join_frame_objects
from smalltargets.errors import DatasetError
from smalltargets.files import escape_name
from smalltargets.formats import coco, mot, yolo
from smalltargets.io.discovery import get_natural_sort_key, is_image, is_video, walk_files
from smalltargets.io.sources import Source
from smalltargets.names import Key, remove_media_suffix, to_key
from smalltargets.objects import Objects
from smalltargets.split_lists import find_directory_split, find_split_lists, is_split_list

log = logging.getLogger(__name__)

SplitClip = tuple[str | None, Clip]

_MEDIA_DIRECTORIES = frozenset({"images", "videos", "img1"})
_NOT_LABELS = re.compile(r"readme.*|licen[cs]e.*|classes|labels|names|notes|det")
_FRAME_NAME = re.compile(r"(.*?)[_-]?(\d+)")
_LAYOUT_HINT = "expected images/ with masks/, or images or videos with MOT, YOLO or COCO boxes"


def find_box_clips(root: Path) -> tuple[list[SplitClip], dict[str, Path]]:
    """Each clip with the split that its directory or COCO file names, if either does; and the split lists."""
    layout = _Layout(root)
    if not layout.images and not layout.videos:
        raise DatasetError(f"{root} holds no image or video: {_LAYOUT_HINT}")
    clips = [*layout.pair_videos(), *layout.pair_sequences(), *layout.pair_images()]
    lists = find_split_lists(root, (path for path in layout.files if path not in layout.used_labels))
    layout.require_complete_pairing({path.parent for path in lists.values()})
    return clips, lists


class _Layout:
    """Each `pair_*` method records the label files that it uses, so that none is dropped silently."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.files = sorted(walk_files(root), key=get_natural_sort_key)
        media = [path for path in self.files if is_image(path) or is_video(path)]
        # Files beside a directory named for images or videos are previews or results.
        nested = [p for p in media if not _MEDIA_DIRECTORIES.isdisjoint(map(str.casefold, p.relative_to(root).parts))]
        media = nested or media
        self.images = self._index_by_key([path for path in media if is_image(path)])
        self.videos = self._index_by_key([path for path in media if is_video(path)])
        self.texts = self._index_by_key([path for path in self.files if path.suffix.lower() == ".txt"], unique=False)
        self.coco_files = {
            path: objects
            for path in self.files
            if path.suffix.lower() == ".json" and (objects := coco.read_image_objects(path)) is not None
        }
        self.used_labels: set[Path] = set()
        self.unlabelled_videos: list[Path] = []

    def pair_videos(self) -> Iterator[SplitClip]:
        frame_labels: dict[Key, dict[str, Path]] = defaultdict(dict)
        for key, path in self.texts.items():
            if key not in self.images and key not in self.videos and (match := _FRAME_NAME.fullmatch(key[-1])):
                owner = key[:-1] if key[:-1] in self.videos else (*key[:-1], match[1])
                frame_labels[owner][key[-1]] = path
        coco_files = {self._get_key(path): path for path in self.coco_files}
        for key, video in self.videos.items():
            reader: BoxReader | None = None
            if mot_file := self._find_mot_file(key, is_only_clip=len(self.videos) == 1 and not self.images):
                reader = partial(_read_mot, mot_file)
            elif key in frame_labels:
                self.used_labels.update(frame_labels[key].values())
                reader = partial(_read_yolo, _index_by_frame(frame_labels[key], video))
            elif key in coco_files or (len(self.videos) == len(coco_files) == 1 and not self.images):
                path = coco_files.get(key) or next(iter(self.coco_files))
                self.used_labels.add(path)
                objects = {
                    PureWindowsPath(name).stem.casefold(): each for name, each in self.coco_files.pop(path).items()
                }
                reader = partial(_join_objects, _index_by_frame(objects, video))
            else:
                self.unlabelled_videos.append(video)
            yield _get_split(key), Clip(Source(self._get_name(video), "video", (video,)), read_boxes=reader)

    def pair_sequences(self) -> Iterator[SplitClip]:
        directories: dict[Key, list[Key]] = defaultdict(list)
        for key in self.images:
            directories[key[:-1]].append(key)
        for directory, keys in directories.items():
            if path := self._find_mot_file(directory, is_only_clip=len(directories) == 1):
                files = tuple(self.images.pop(key) for key in keys)
                source = Source("/".join(directory) or self.root.resolve().name, "sequence", files)
                yield _get_split(directory), Clip(source, read_boxes=partial(_read_mot, path))

    def pair_images(self) -> Iterator[SplitClip]:
        """An image without a YOLO file has no target, as in Ultralytics. One that no COCO file lists is unlabelled."""
        if self.coco_files:
            yield from self._pair_coco_images()
            return
        for key, image in self.images.items():
            if path := self.texts.get(key):
                self.used_labels.add(path)
            reader = partial(_read_yolo, {0: path}) if path else None
            yield _get_split(key), Clip(Source(self._get_name(image), "image", (image,)), read_boxes=reader)

    def require_complete_pairing(self, list_directories: set[Path]) -> None:
        unused = [path for key, path in self.texts.items() if not _NOT_LABELS.fullmatch(key[-1])]
        unused = [path for path in unused if path.parent not in list_directories or not is_split_list(path)]
        if unused := [path for path in unused if path not in self.used_labels and not self.coco_files]:
            raise DatasetError(f"{unused[0]} matches no image or video by name ({len(unused)} such label files)")
        if self.used_labels:
            if self.unlabelled_videos:
                raise DatasetError(
                    f"{self.unlabelled_videos[0]} has no label file: add one, empty if the video has no target"
                )
            return
        others = [path for path in self.files if path.suffix.lower() in (".xml", ".json", ".csv", ".mat", ".npy")]
        image_keys = [self._get_key(path) for path in self.files if is_image(path)]
        directories = {tuple(part for part in key[:-1] if not find_directory_split([part])) for key in image_keys}
        if others or len(directories) > 1:  # labels in a format or directory that was not recognised
            unread = f", and {others[0].name} is in no supported format" if others else ""
            raise DatasetError(
                f"{self.root} has no labels{unread}: {_LAYOUT_HINT}, or one directory of target-free frames"
            )
        log.warning("%s has no label files, so its frames count as target-free", self.root)

    def _pair_coco_images(self) -> Iterator[SplitClip]:
        keys_by_stem: dict[str, list[Key]] = defaultdict(list)
        for key in self.images:
            keys_by_stem[key[-1]].append(key)
        listed_in: dict[Key, Path] = {}
        for path, objects_by_name in self.coco_files.items():
            self.used_labels.add(path)
            directory = self._get_key(path)[:-1]
            split = find_directory_split((*directory, *re.split(r"[_.-]", path.stem)))
            for name, objects in objects_by_name.items():
                listed = to_key(remove_media_suffix(name))
                key = _resolve_image(listed, directory, split, keys_by_stem[listed[-1]], f"{path}: {name}")
                if key in listed_in:
                    raise DatasetError(f"{self.images[key]} is in both {listed_in[key]} and {path}: remove it from one")
                listed_in[key] = path
                source = Source(self._get_name(self.images[key]), "image", (self.images[key],))
                yield split or _get_split(key), Clip(source, read_boxes=partial(_join_objects, {0: objects}))
        if unlisted_count := len(self.images) - len(listed_in):
            log.warning("%d images under %s are in no COCO file, and are not used", unlisted_count, self.root)

    def _find_mot_file(self, key: Key, is_only_clip: bool) -> Path | None:
        is_split_directory = (
            key and key not in self.videos and find_directory_split(key[-1:])
        )  # train.txt is then a list
        for candidate in (() if is_split_directory else key, (*key, "gt"), ("gt",) if is_only_clip else ()):
            if path := self.texts.get(candidate):
                self.used_labels.add(path)
                return path
        return None

    def _index_by_key(self, paths: list[Path], unique: bool = True) -> dict[Key, Path]:
        index: dict[Key, Path] = {}
        for path in paths:
            key = self._get_key(path)
            if index.setdefault(key, path) != path and (unique or not _NOT_LABELS.fullmatch(key[-1])):
                raise DatasetError(f"{index[key]} and {path} have the same name: keep one")
        return index

    def _get_key(self, path: Path) -> Key:
        return to_key("/".join((*path.parts[len(self.root.parts) : -1], path.stem)))

    def _get_name(self, path: Path) -> str:
        return "/".join((*self._get_key(path)[:-1], escape_name(path.stem)))


def _get_split(key: Key) -> str | None:
    return find_directory_split(key[:-1])


def _resolve_image(listed: Key, directory: Key, split: str | None, candidates: list[Key], description: str) -> Key:
    """The image that a COCO `file_name` means, among the `candidates` with its base name."""
    for matches in (
        [key for key in candidates if key == (*directory, *listed)],
        [key for key in candidates if key[-len(listed) :] == listed and _get_split(key) in (split, None)],
        candidates,
    ):
        if len(matches) == 1:
            return matches[0]
    raise DatasetError(f"{description} must name one image, but names {len(candidates)}")


def _index_by_frame[Label](labels: dict[str, Label], video: Path) -> dict[int, Label]:
    """CVAT's `frame_000000` names count from 0, as do any that include 0. Others count from 1, as Ultralytics' do."""
    matches = [_FRAME_NAME.fullmatch(name) for name in labels]
    numbers = [int(match[2]) for match in matches if match]
    if len(set(numbers)) < len(labels):
        raise DatasetError(f"the per-frame labels of {video} must each be named with their own frame number")
    first_number = 0 if 0 in numbers or all(re.fullmatch(r"frame_\d{6}", name) for name in labels) else 1
    return {number - first_number: label for number, label in zip(numbers, labels.values(), strict=True)}


def _read_mot(path: Path, _size_wh: tuple[int, int]) -> mot.TrackedObjects:
    return mot.read_tracks(path)


def _read_yolo(paths: dict[int, Path], size_wh: tuple[int, int]) -> mot.TrackedObjects:
    return join_frame_objects({index: yolo.read_labels(path, size_wh, None) for index, path in paths.items()})


def _join_objects(objects: dict[int, Objects], _size_wh: tuple[int, int]) -> mot.TrackedObjects:
    return join_frame_objects(objects)
