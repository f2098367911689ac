"""Reading a run's data sets into frame stores."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from tqdm import tqdm

from gidnet.data.clips import Boxes, Clip
from gidnet.frames import fill_invalid, find_valid_pixels, resize_frame
from gidnet.stretch import Stretch
from gidnet.training.frame_store import Frame, FrameStore, create_frame
from gidnet.training.label_maps import convert_boxes, measure_box_polarity
from gidnet.training.recipe import Recipe
from gidnet.training.run import Run
from gidnet.training.splits import split_training_clips
from gidnet.training.synthetic import generate_frame
from smalltargets.concurrency import get_worker_count, map_concurrently
from smalltargets.distributed import get_rank, get_world_size
from smalltargets.errors import InputError
from smalltargets.io.masks import resize_mask

log = logging.getLogger(__name__)

_POLARITY_CLIP_COUNT, _POLARITY_FRAME_COUNT, _POLARITY_STRIDE = 24, 4, 10
_GENERATED_BACKGROUND_FRACTION = 0.4


@dataclass(frozen=True)
class DataSource:
    """One data set of a run."""

    train_clips: list[Clip]
    val_clips: list[Clip]
    ignores_boxes: bool
    is_black_hot: bool


@dataclass
class TrainingData:
    """`source_weights` and `source_has_masks` have an entry per data set, and a last for any synthetic frames."""

    train: FrameStore
    val: FrameStore
    val_boxes: list[Boxes | None] = field(default_factory=list)  # None for a frame with a mask
    source_weights: list[float] = field(default_factory=list)
    source_has_masks: list[bool] = field(default_factory=list)
    epoch_pixel_count: int = 0
    has_val_split: bool = False
    is_black_hot: bool = False
    clip_digests: set[str] = field(default_factory=set)


def load_training_data(run: Run, stretch: Stretch, memory_bytes: float) -> TrainingData:
    """Read every file once, so that a bad one stops the run before any training. Validation is divided among ranks."""
    recipe = run.recipe
    sources = [_open_source(Path(directory), recipe) for directory in run.data]
    data = TrainingData(FrameStore(memory_bytes * 0.8), FrameStore(memory_bytes * 0.2))
    for index, source in enumerate(sources):
        for frame, _ in _read_clips(source.train_clips, source, recipe, stretch):
            data.train.append(frame, index)
        for frame, boxes in _read_clips(source.val_clips[get_rank() :: get_world_size()], source, recipe, stretch):
            data.val.append(frame, index)
            data.val_boxes.append(boxes)
    if not recipe.synthetic_share and not any(len(record.targets_xy) for record in data.train.records):
        raise InputError(f"no training frame in {', '.join(run.data)} has a labelled target")
    frame_counts = np.bincount([record.source_index for record in data.train.records])
    weights = np.array(run.get_data_weights() or frame_counts, float)
    weights /= weights.sum()
    data.source_weights = (weights * (1 - recipe.synthetic_share)).tolist()
    data.source_has_masks = [source.train_clips[0].mask is not None for source in sources]
    data.clip_digests = {clip.compute_digest() for source in sources for clip in source.train_clips}
    data.epoch_pixel_count = data.train.pixel_count
    data.has_val_split = any(source.val_clips for source in sources)
    data.is_black_hot = any(source.is_black_hot for source in sources) and all(
        source.is_black_hot or not any(clip.mask or clip.read_boxes for clip in source.train_clips)
        for source in sources
    )
    for directory, frame_count, weight in zip(run.data, frame_counts, data.source_weights, strict=True):
        log.info("%s: %d training frames, %.0f%% of the crops", directory, frame_count, 100 * weight)
    if recipe.synthetic_share:
        _append_synthetic_frames(data.train, weights / frame_counts, recipe.synthetic_frames, stretch, run.seed)
        data.source_weights.append(recipe.synthetic_share)
        data.source_has_masks.append(False)
    return data


def _open_source(directory: Path, recipe: Recipe) -> DataSource:
    train_clips, val_clips = split_training_clips(directory, recipe.val_share)
    ignores_boxes = directory.name.casefold() in map(str.casefold, recipe.ignore_boxes)
    is_black_hot = recipe.polarity == "black-hot"
    if recipe.polarity == "auto" and not ignores_boxes and (is_black_hot := _has_dark_objects(train_clips)):
        log.info("%s: the boxed objects are darker than their surroundings, so it is read as black-hot", directory)
    return DataSource(train_clips, val_clips, ignores_boxes, is_black_hot)


def _has_dark_objects(clips: Sequence[Clip]) -> bool:
    boxed = [clip for clip in clips if clip.read_boxes]
    votes = 0
    for clip in boxed[:: len(boxed) // _POLARITY_CLIP_COUNT + 1]:
        frames = (f for f in clip.read_frames(_POLARITY_STRIDE) if isinstance(f.truth, Boxes) and len(f.truth.xyxy))
        for frame in islice(frames, _POLARITY_FRAME_COUNT):
            assert isinstance(frame.truth, Boxes)
            votes += measure_box_polarity(np.nan_to_num(np.asarray(frame.image, np.float32)), frame.truth)
    return votes < 0


def _read_clips(
    clips: Sequence[Clip], source: DataSource, recipe: Recipe, stretch: Stretch
) -> Iterator[tuple[Frame, Boxes | None]]:
    labelled_frames = (
        (frame.image, frame.truth)
        for clip in tqdm(clips, "reading", unit=" clips", leave=False, delay=2)
        for frame in clip.read_frames(recipe.video_stride)
    )
    convert = partial(_convert_frame, source, recipe.size, stretch)
    yield from map_concurrently(lambda pair: convert(*pair), labelled_frames, get_worker_count())


def _convert_frame(
    source: DataSource, size: int, stretch: Stretch, image: np.ndarray, truth: np.ndarray | Boxes
) -> tuple[Frame, Boxes | None]:
    if size:
        scale_xy = size / np.array(image.shape[::-1])
        truth = truth.scale(scale_xy) if isinstance(truth, Boxes) else resize_mask(truth, (size, size))
        image = resize_frame(image, size)
    image, valid = np.asarray(image), find_valid_pixels(image)
    image = stretch(image) if valid is None else fill_invalid(stretch(image, valid), valid)
    if source.is_black_hot:
        image = -image
    if not isinstance(truth, Boxes):
        return create_frame(image, truth.astype(np.uint8)), None
    boxes = truth.ignore_all() if source.ignores_boxes else truth
    return create_frame(image, convert_boxes(image, boxes)), boxes


def _append_synthetic_frames(
    store: FrameStore, frame_weights: np.ndarray, count: int, stretch: Stretch, seed: int
) -> None:
    """`frame_weights` is, for each data set, the probability of one of its frames being a background."""
    probabilities = frame_weights[[record.source_index for record in store.records]]
    backgrounds = np.random.default_rng(seed).choice(len(store), count, p=probabilities / probabilities.sum())
    for number, background in enumerate(tqdm(backgrounds, "generating", unit=" frames", leave=False, delay=2)):
        rng = np.random.default_rng((seed, number))
        index = None if rng.random() < _GENERATED_BACKGROUND_FRACTION else int(background)
        store.append(generate_frame(store, index, stretch, rng), len(frame_weights))
