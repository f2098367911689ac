import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

from gidnet.blobs import find_blobs
from gidnet.data.clips import Boxes
from gidnet.stretch import Stretch
from gidnet.training.batches import BatchRequest, CropBatches
from gidnet.training.crops import Batch, CropSampler
from gidnet.training.data import load_training_data
from gidnet.training.frame_store import FrameStore, create_frame
from gidnet.training.label_maps import BACKGROUND, BODY, IGNORED, TARGET, convert_boxes, measure_box_polarity
from gidnet.training.objective import compute_loss
from gidnet.training.recipe import load_recipe
from gidnet.training.run import Run
from gidnet.training.synthetic import generate_frame


def create_batches(directory, *changes, memory_bytes=1e9):
    run = Run([str(directory)], load_recipe("default", changes))
    return CropBatches(load_training_data(run, Stretch(), memory_bytes), run)


def create_sampler(images, weights, *changes, has_masks=True):
    store = FrameStore(1e9)
    for index, image in enumerate(images):
        store.append(create_frame(image.astype(np.float32), (image > 2).astype(np.uint8)), index)
    return CropSampler(store, weights, [has_masks] * len(images), load_recipe("default", changes), torch.device("cpu"))


def test_crops_keep_labels_on_their_targets(demo_set):
    batches = create_batches(demo_set, "zoom_share=1", "rotate=30", "crops=[80]", "batch=40")
    images, labels, _ = (part.numpy() for part in batches[BatchRequest(0, 80, False)])
    shifts = [(dy, dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1)]
    assert max(shifts, key=lambda shift: (images * np.roll(labels, shift, (2, 3))).sum()) == (0, 0)


@pytest.mark.parametrize(("settled", "has_masks"), [(True, True), (False, True), (True, False)])
def test_only_settled_crops_of_masked_frames_are_exact_copies(settled, has_masks):
    image = np.random.default_rng(0).normal(0, 1, (30, 40)).astype(np.float16)
    changes = ["zoom_share=1", "rotate=30", "noise=0.1", "restretch=1", "tone=0.3", "blur=1", "invert=0.5"]
    sampler = create_sampler([image], [1], *changes, "crops=[16]", "batch=20", has_masks=has_masks)
    windows = np.lib.stride_tricks.sliding_window_view(np.stack((image, image > 2)), (2, 16, 16))[0]
    batch = sampler.sample_batch(16, settled)
    crops = torch.cat((batch.images, batch.labels), 1).numpy()
    assert {bool((windows == crop).all((2, 3, 4)).any()) for crop in crops} == {settled and has_masks}


def test_a_frame_smaller_than_the_crop_is_mirrored():
    image = np.random.default_rng(0).random((3, 5)).astype(np.float16)
    crop = create_sampler([image], [1], "crops=[16]").sample_batch(16, settled=True).images[0, 0]
    assert np.array_equal(crop, np.pad(image, ((0, 13), (0, 11)), "symmetric"))


def test_every_batch_has_each_sources_fraction():
    images = [np.full((20 + 50 * index, 20), index) for index in range(3)]
    sampler = create_sampler(images, [0.5, 0.125, 0.375], "crops=[16]", "batch=16")
    for _ in range(5):
        batch = sampler.sample_batch(16, settled=True)
        assert batch.source_indices.bincount().tolist() == [8, 2, 6]
        assert torch.equal(batch.images[:, 0, 0, 0].long(), batch.source_indices)


def test_a_worker_receives_a_file_descriptor_and_no_copy_of_the_frames(demo_set):
    batches = create_batches(demo_set, memory_bytes=0)
    message = ForkingPickler.dumps(batches)
    assert len(message) < batches.data.train.pixel_count / 2
    request = BatchRequest(3, 32, False)
    assert torch.equal(pickle.loads(message)[request].images, batches[request].images)


def test_a_box_becomes_its_bright_pixels_with_an_ignored_margin():
    image = np.zeros((40, 40), np.float32)
    image[18:21, 12:15] = image[18:21, 22:25] = 1  # two engines
    boxes = Boxes(np.array([[10.0, 15, 28, 24]]), np.array([-1]), np.array([[0.0, 0, 3, 3]]))
    expected = np.full((40, 40), BACKGROUND)
    expected[13:26, 8:30] = expected[:5, :5] = IGNORED
    expected[18:21, 12:25] = BODY
    expected[image > 0] = TARGET
    assert np.array_equal(convert_boxes(image, boxes), expected)
    assert (measure_box_polarity(image, boxes), measure_box_polarity(-image, boxes)) == (1, -1)


def test_boxes_of_any_size_and_position_label_nothing_outside_their_margin():
    rng = np.random.default_rng(0)
    for _ in range(300):
        image = rng.normal(0, 1, rng.integers(1, 30, 2)).astype(np.float32) ** rng.choice((1, 5))
        corner = rng.uniform(-10, 30, 2)
        box = np.r_[corner, corner + rng.uniform(0, 20, 2) * rng.integers(0, 2, 2)]
        y, x = np.nonzero(convert_boxes(image, Boxes(box[None], np.array([-1]))))
        assert ((x > box[0] - 3) & (y > box[1] - 3) & (x < box[2] + 2) & (y < box[3] + 2)).all()


@pytest.mark.parametrize("channel_count", [1, 2])
def test_ignored_pixels_get_no_gradient(channel_count):
    labels = torch.randint(4, (2, 1, 16, 16), generator=torch.Generator().manual_seed(0)).byte()
    logits = torch.zeros(2, channel_count, 16, 16, requires_grad=True)
    compute_loss(logits, Batch(logits, labels, torch.tensor([0, 1])), load_recipe("default").loss, 1, 2).backward()
    signs = {label: set(logits.grad[:, -1:][labels == label].sign().tolist()) for label in range(4)}
    assert signs == {BACKGROUND: {1}, TARGET: {-1}, BODY: {-1}, IGNORED: {0}}
    assert logits.grad[:, :1][labels == BODY].any() == (channel_count == 1)


def test_synthetic_targets_span_1_to_60_pixels_and_are_brighter_than_their_background():
    frames = [generate_frame(FrameStore(0), None, Stretch(), np.random.default_rng(seed)) for seed in range(80)]
    frames = [frame for frame in frames if len(frame.targets_xy)]
    assert all(np.median(frame.image[frame.labels == TARGET]) > np.quantile(frame.image, 0.1) for frame in frames)
    sizes = np.concatenate(
        [np.ptp(find_blobs(f.labels == TARGET).compute_boxes_xyxy().reshape(-1, 2, 2), 1).max(1) for f in frames]
    )
    assert sizes.min() == 1 and sizes.max() >= 55
    assert max(len(frame.targets_xy) for frame in frames) > 50
