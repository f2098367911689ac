import warnings

import pytest
import torch
from torch.nn import functional as F

from ultralytics_aclc import CAFGM, CEM, LCM, SimAM
from ultralytics_aclc.layers import GhostBottleneck


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def weights_of(module):
    return sum(m.weight.numel() for m in module.modules() if isinstance(m, torch.nn.Conv2d))


def test_cem_follows_equations_1_to_4():
    cem, x = CEM(64), torch.randn(2, 64, 9, 7)

    def two_layers(mlp, pooled):
        return (pooled.flatten(1) @ mlp[0].weight.T).relu() @ mlp[2].weight.T

    mean, peak = F.adaptive_avg_pool2d(x, 1), F.adaptive_max_pool2d(x, 1)
    channel = (two_layers(cem.shared, mean) + two_layers(cem.shared, peak)).sigmoid()
    gated = torch.einsum("nc,nc,nchw->nchw", channel, two_layers(cem.excite, mean).sigmoid(), x)
    spatial = F.conv2d(torch.stack((gated.mean(1), gated.max(1).values), 1), cem.spatial.weight, padding=3).sigmoid()
    assert cem.spatial.kernel_size == (7, 7)
    torch.testing.assert_close(cem(x), spatial * gated)


def test_lcm_has_the_weights_of_equation_7_and_each_half_switches_off():
    assert weights_of(LCM(32, 48, cem=False)) == 3 * 3 * 32 + 32 * 48
    assert weights_of(LCM(32, 48, separable=False, cem=False)) == 3 * 3 * 32 * 48
    lcm, x = LCM(32, 48, 3, 2).eval(), torch.randn(1, 32, 17, 9)
    assert isinstance(lcm.cem, CEM) and lcm(x).shape == (1, 48, 9, 5)
    torch.testing.assert_close(lcm(x), lcm.cem(lcm.conv[1](lcm.conv[0](x))))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("spread", [0.01, 1, 30])
def test_simam_follows_equations_13_and_14(training, layout, spread):
    x = (torch.randn(2, 5, 6, 3, dtype=torch.double) + 1) * spread
    variance, mean = torch.var_mean(x, (2, 3), keepdim=True)
    energy = 4 * (variance + 1e-4) / ((x - mean) ** 2 + 2 * variance + 2e-4)
    detections = SimAM()(x.float().contiguous(memory_format=layout).requires_grad_(training))
    torch.testing.assert_close(detections, ((1 / energy).sigmoid() * x).float())


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float])
@pytest.mark.parametrize(("side", "spread"), [(256, 300), (1, 1), (8, 0)])
def test_simam_is_finite_on_large_single_and_constant_maps(training, dtype, side, spread):
    x = (100 + spread * torch.randn(1, 4, side, side)).to(dtype).requires_grad_(training)
    detections = SimAM()(x)
    assert detections.dtype == dtype
    torch.testing.assert_close(detections.double(), SimAM()(x.double()), rtol=0.03, atol=0.01)
    assert detections.isfinite().all()
    if training:
        assert torch.autograd.grad(detections.float().sum(), x)[0].isfinite().all()


def test_ghost_bottleneck_follows_equations_9_and_10():
    block, x = GhostBottleneck(16).eval(), torch.randn(1, 16, 8, 8)
    y = x
    for ghost in (block.cv1, block.cv2):
        intrinsic = F.silu(ghost.cv1.bn(F.conv2d(y, ghost.cv1.conv.weight)))
        assert ghost.cv1.conv.weight.shape == (8, 16, 1, 1)
        cheap = [F.conv2d(intrinsic[:, [i]], ghost.cv2.conv.weight[[i]], padding="same") for i in range(8)]
        y = torch.cat((intrinsic, F.silu(ghost.cv2.bn(torch.cat(cheap, 1)))), 1)
    torch.testing.assert_close(block(x), x + y)


def test_cafgm_is_c2f_with_ghost_bottlenecks_and_then_simam():
    from ultralytics.nn.modules import C2f

    block, c2f, x = CAFGM(24, 32, 2).eval(), C2f(24, 32, 2).eval(), torch.randn(2, 24, 8, 6)
    c2f.cv1, c2f.cv2, c2f.m = block.cv1, block.cv2, block.m
    assert [type(m) for m in block.m] == [GhostBottleneck] * 2
    torch.testing.assert_close(block(x), SimAM()(c2f(x)))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_layers_train_deterministically_as_plain_modules(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    network = torch.nn.Sequential(LCM(3, 10, 3, 2), CEM(10), CAFGM(10, 14), SimAM()).to(device)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with warnings.catch_warnings(), torch.autograd.profiler.profile() as profile:
            warnings.filterwarnings("error", ".*deterministic implementation")
            network(torch.randn(2, 3, 15, 15, device=device)).sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert not [event.name for event in profile.function_events if "adaptive" in event.name]  # CUDA would warn
    assert all(p.grad.isfinite().all() for p in network.parameters())
