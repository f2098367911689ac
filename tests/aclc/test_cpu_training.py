from copy import deepcopy

import pytest
import torch
from ultralytics import YOLO
from ultralytics.cfg import get_cfg
from ultralytics.nn.modules import Conv, DWConv, GhostConv
from ultralytics.nn.tasks import DetectionModel, OBBModel

from smalltargets.hardware import cpu_has_bf16
from ultralytics_aclc import CAFGM, CEM, LCM, SimAM, training

needs_bf16 = pytest.mark.skipif(not cpu_has_bf16(), reason="this processor has no bf16")


def compute_similarity(a, b):
    return torch.cosine_similarity(a.flatten().double(), b.flatten().double(), dim=0, eps=1e-30)


@needs_bf16
@pytest.mark.parametrize(
    ("build", "channels", "side"),
    [
        (lambda: LCM(64, 64, 3, 2), 64, 160),
        (lambda: LCM(128, 128, 3, 2), 128, 80),
        (lambda: LCM(48, 64, 3, 2), 48, 160),
        (lambda: CAFGM(256, 64), 256, 80),
        (lambda: CAFGM(112, 48, e=0.67), 112, 160),
        (lambda: CAFGM(224, 64, e=0.75), 224, 80),
        (lambda: CAFGM(384, 256), 384, 20),
        (lambda: GhostConv(32, 32), 32, 256),
        (lambda: DWConv(48, 48, 3), 48, 160),
        (lambda: CEM(64), 64, 80),
        (SimAM, 64, 80),
    ],
)
def test_bf16_channels_last_gradients_match_fp32_at_real_sizes(build, channels, side):
    torch.manual_seed(0)
    layer, x = build(), torch.randn(2, channels, side, side)
    gradients = []
    for fast in (False, True):
        image = (x.to(torch.bfloat16, memory_format=torch.channels_last) if fast else x.clone()).requires_grad_()
        with torch.autocast("cpu", torch.bfloat16, enabled=fast):
            output = layer(image)
        weights = [p for p in layer.parameters() if p.ndim == 4]
        gradients.append(torch.autograd.grad(output.float().square().sum(), [image, *weights]))
    for exact, quick in zip(*gradients, strict=True):
        assert compute_similarity(exact, quick) > 0.97
        assert quick.norm().item() == pytest.approx(exact.norm().item(), rel=0.1)


@pytest.mark.parametrize("name", ["aclc.yaml", "aclc-p2.yaml", "aclc-obb.yaml"])
@pytest.mark.parametrize("amp", [pytest.param(True, marks=needs_bf16), False])
def test_a_fast_step_has_the_loss_of_a_plain_one(name, amp, random_batch):
    torch.manual_seed(0)
    fast = (OBBModel if "obb" in name else DetectionModel)(name, nc=3, verbose=False)
    fast.args = get_cfg(overrides={"amp": amp})
    plain = deepcopy(fast)
    plain.yaml.update(fast_cpu=False, assigner="dense")
    batch, seen = random_batch(side=256, oriented="obb" in name), []
    for model in (fast, plain):
        model.model[4].register_forward_hook(lambda _, __, out: seen.append((out.dtype, out.stride(1) == 1)))
    losses = [model(batch)[0] for model in (fast, plain)]
    assert seen == [(torch.bfloat16 if amp else torch.float32, True), (torch.float32, False)]
    torch.testing.assert_close(*losses, rtol=0.05 if amp else 1e-3, atol=0)
    for loss in losses:
        loss.sum().backward()
    gradients = [torch.cat([p.grad.flatten() for p in m.parameters() if p.requires_grad]) for m in (fast, plain)]
    assert gradients[0].isfinite().all()
    if not amp:  # rounding to bf16 changes which anchors an untrained model is assigned
        assert compute_similarity(*gradients) > 0.999


@pytest.mark.parametrize("amp", [False, True])
def test_recomputed_activations_give_the_gradients_of_stored_ones(amp, monkeypatch):
    monkeypatch.setattr(training, "_has_bf16", lambda: True)  # emulated where the processor lacks it
    torch.manual_seed(0)
    model, images = torch.nn.Sequential(*(Conv(8, 8, 3) for _ in range(3)), CAFGM(8, 8)), torch.randn(2, 8, 24, 24)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    model[1].act, model.args = torch.nn.SiLU(inplace=True), get_cfg(overrides={"amp": amp})
    model[2].bn.eval().requires_grad_(False)  # as `freeze` leaves it
    weights, gradients = [each for each in model.parameters() if each.requires_grad], []
    for pack in (training._pack_tensor, lambda tensor: tensor.detach().detach):
        monkeypatch.setattr(training, "_pack_tensor", pack)
        gradients.append(torch.autograd.grad(training.forward(model, images).square().sum(), weights))
    for actual, expected in zip(*gradients, strict=True):
        assert (actual - expected).norm() < (0.02 if amp else 1e-4) * expected.norm()


def test_saved_weights_follow_the_training_after_a_validation(tiny_data, tmp_path):
    model = YOLO("aclc.yaml")
    model.add_callback("on_train_start", lambda trainer: setattr(trainer.ema, "decay", lambda _: 0))
    model.train(
        data=tiny_data(), cfg="aclc-aerial.yaml", epochs=2, imgsz=64, batch=4, nbs=4, plots=False, project=tmp_path
    )
    saved, trained = YOLO(model.trainer.last).model, model.trainer.model.cpu()
    # With a decay of 0, the moving average is the latest weights, saved in fp16.
    torch.testing.assert_close(list(saved.parameters()), list(trained.parameters()), rtol=2e-3, atol=5e-5)
