import cv2
import numpy as np
import pytest
import torch

from smalltargets.formats import visdrone

IMGSZ = 128


@pytest.fixture(scope="session")
def create_image():
    """Makes a BGR image of coloured blobs."""

    def make(width, height, seed=0):
        blobs = np.random.default_rng(seed).integers(0, 256, (height // 8 + 2, width // 8 + 2, 3), np.uint8)
        return cv2.resize(blobs, (width, height), interpolation=cv2.INTER_CUBIC)

    return make


@torch.no_grad()
def calibrate(network, images):
    """Make about one anchor in seven of the finest level find a box 8 to 16 pixels wide."""

    def normalise(last, _, output):
        spread = output.std((0, 2, 3))
        last.weight /= spread[:, None, None, None]
        last.bias[:] = (last.bias - output.mean((0, 2, 3))) / spread - 3.3

    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            module.weight.fill_(0.3)  # nearly linear, so that rounding errors do not grow
    network.model[13].cv2.bn.weight.zero_()  # deep random layers swing wildly on other images
    hooks = []
    for name, branches in network.model[-1].named_children():
        if name.endswith("cv2"):
            bias = branches[0][-1].bias
            bias[:] = -torch.arange(16.0).repeat(4) if len(bias) == 64 else 0.7
        elif name.endswith("cv3"):
            hooks.append(branches[0][-1].register_forward_hook(normalise))
            for branch in branches[1:]:
                branch[-1].weight.zero_()
                branch[-1].bias.fill_(-20)
    network.train()(images)
    for hook in hooks:
        hook.remove()


@pytest.fixture(scope="session")
def weights(tmp_path_factory, create_image):
    """Makes a checkpoint of seeded random weights, scaled so that it finds small boxes that depend on the image."""
    from ultralytics import YOLO

    directory = tmp_path_factory.mktemp("weights")

    def make(config="yolo11n.yaml", channels=3):
        path = directory / f"{config.removesuffix('.yaml')}-{channels}.pt"
        if path.exists():
            return path
        torch.manual_seed(0)
        network = type(YOLO(config).model)(config, ch=channels, nc=len(visdrone.NAMES), verbose=False)
        network.names = dict(enumerate(visdrone.NAMES))
        images = np.stack([create_image(IMGSZ, IMGSZ, seed)[..., :channels] for seed in range(4)])
        calibrate(network, torch.from_numpy(images).permute(0, 3, 1, 2) / 255)
        torch.save({"model": network.eval(), "train_args": {"imgsz": IMGSZ, "task": YOLO(config).task}}, path)
        return path

    return make
