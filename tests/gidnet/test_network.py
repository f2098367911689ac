import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from gidnet import GIDNet
from gidnet.architecture import MODELS
from gidnet.nn.conv_norm import fold_network
from gidnet.nn.gisc import GISC
from gidnet.nn.literal import LiteralGISC, unfold_gisc
from gidnet.nn.losses import LOSSES, confidence_loss, peak_loss, sls_loss
from gidnet.nn.msdc import MSDC
from gidnet.nn.residual import Residual
from gidnet.training.crops import Batch
from gidnet.training.recipe import load_recipe
from gidnet.training.step import Step


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def with_used_norms(module, channels):
    for _ in range(3):
        module(torch.randn(2, channels, 32, 32))
    return module.eval()


@pytest.mark.parametrize("dilations", [(1,), (2,), (1, 2)])
@pytest.mark.parametrize("theta", [0, 0.7, 1])
def test_gisc_is_equations_9_to_14(dilations, theta):
    gisc, x = GISC(3, dilations, theta), torch.randn(2, 3, 9, 11)
    torch.testing.assert_close(gisc(x), LiteralGISC(gisc)(x))
    # One pixel by hand: intensity is the weighted sum, gradient the weighted sum of differences from the centre.
    expected = 0
    for weights, d in zip(gisc.weight[:, 1], dilations, strict=True):
        taps = x[0, 1, 4 - d : 5 + d : d, 5 - d : 6 + d : d].flatten()
        expected += (1 - theta) * (weights * taps).sum() + theta * (weights * (taps - x[0, 1, 4, 5])).sum()
    torch.testing.assert_close(gisc(x)[0, 1, 4, 5], expected)


def test_msdc_is_equations_15_to_19():
    msdc, x = with_used_norms(MSDC(5, 8), 5), torch.randn(1, 5, 12, 12)
    assert [branch[0].dilations for branch in (msdc.near, msdc.far, msdc.both)] == [(1,), (2,), (1, 2)]
    literal = unfold_gisc(msdc)
    projected = literal.project(x)
    y2 = F.relu(literal.near(projected[:, 2:4]))
    y3 = F.relu(literal.far(projected[:, 4:6] + y2))
    y4 = F.relu(literal.both(projected[:, 6:] + y3))
    expected = F.relu(literal.merge(torch.cat([projected[:, :2], y2, y3, y4], 1)) + projected)
    torch.testing.assert_close(msdc(x), expected)


def test_residual_block_gates_channels_then_positions():
    block, x = with_used_norms(Residual(4, 32), 4), torch.randn(2, 4, 8, 10)
    y, gates = block.second(F.relu(block.first(x))), block.attention
    y = y * torch.sigmoid(gates.channel(F.adaptive_avg_pool2d(y, 1)) + gates.channel(F.adaptive_max_pool2d(y, 1)))
    y = y * torch.sigmoid(gates.spatial(torch.stack([y.mean(1), y.max(1).values], 1)))
    torch.testing.assert_close(block(x), F.relu(y + block.shortcut(x)))


def test_network_is_equations_1_to_8():
    net, image = with_used_norms(GIDNet(), 1), torch.randn(1, 1, 32, 48)
    e = [net.encoder[0](net.stem(image))]
    for stage in net.encoder[1:]:
        e.append(stage(F.max_pool2d(e[-1], 2)))
    d = e[4]
    for i in (3, 2, 1, 0):
        d = net.decoder[i](torch.cat([F.interpolate(d, e[i].shape[2:], mode="bilinear"), e[i]], 1))
    torch.testing.assert_close(net(image), net.head(d + F.relu(net.sfp(e[0]))))


def test_parameter_counts():
    counts = {name: sum(p.numel() for p in GIDNet(spec).parameters()) for name, spec in MODELS.items()}
    assert counts["gidnet"] == pytest.approx(3.65e6, rel=0.005)
    assert max(counts["gidnet-lite"], counts["gidnet-t"]) <= 0.6e6 and counts["gidnet-n"] <= 1.3e6


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("size", [(220, 325), (9, 17), (1, 1)])
def test_any_size_and_folding_changes_nothing(name, size):
    net, x = with_used_norms(GIDNet(MODELS[name]), 1), torch.randn(1, 1, *size)
    folded = fold_network(net)
    assert folded(x).shape == (1, MODELS[name].out_channels, *size)
    assert not any(isinstance(module, GISC | torch.nn.BatchNorm2d) for module in folded.modules())
    torch.testing.assert_close(folded(x), net(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dilations", [(1,), (2,), (1, 2)])
@pytest.mark.parametrize(("channels", "size"), [(4, 256), (8, 64), (16, 128)])
def test_bf16_channels_last_gisc_gradients_at_real_sizes(dilations, channels, size):
    gisc = GISC(channels, dilations)
    x, upstream = (torch.randn(2, channels, size, size).to(memory_format=torch.channels_last) for _ in range(2))
    x.requires_grad_()
    expected = torch.autograd.grad(LiteralGISC(gisc)(x), (x, gisc.weight), upstream)
    with torch.autocast("cpu", torch.bfloat16):
        output = gisc(x)
    for actual, reference in zip(torch.autograd.grad(output, (x, gisc.weight), upstream), expected, strict=True):
        assert (actual - reference).norm() < 0.02 * reference.norm()


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "gidnet")) for name in MODELS])
@pytest.mark.parametrize(("dtype", "least_cosine"), [(torch.float32, 0.9999), (torch.bfloat16, 0.75)])
def test_tuned_step_has_the_literal_networks_gradients(name, dtype, least_cosine):
    # bf16 rounding flips some ReLUs and maxima of a random network, which bounds the agreement:
    # rounding each layer's output of an otherwise fp32 gidnet-n gives 0.88.
    net, recipe = GIDNet(MODELS[name]), load_recipe("default")
    literal = unfold_gisc(net)
    images = torch.randn(2, 1, 128, 128)
    masks, logits = images > 3, literal(images)
    loss = sum(weight * LOSSES[term](logits[:, :1], masks) for term, weight in recipe.loss.items())
    if MODELS[name].confidence:
        loss += recipe.confidence_loss * confidence_loss(logits[:, 1:], masks, torch.zeros_like(masks))
    loss.backward()
    Step(net, recipe, torch.device("cpu"), dtype)(Batch(images, masks.byte(), torch.zeros(2, dtype=int)), lr=0.0)
    actual, expected = (torch.cat([p.grad.flatten() for p in model.parameters()]).double() for model in (net, literal))
    assert F.cosine_similarity(actual, expected, 0) > least_cosine
    assert actual.norm() / expected.norm() == pytest.approx(1, abs=0.03)


def test_sls_is_equations_22_to_28():
    logits, masks = torch.randn(3, 1, 10, 14) - 2, (torch.rand(3, 1, 10, 14) > 0.9).float()
    y, x = np.mgrid[:10, :14]
    expected = 0
    for p, g in zip(logits.sigmoid()[:, 0].numpy(), masks[:, 0].numpy(), strict=True):
        sp, sg = p.sum(), g.sum()
        iou = (p * g).sum() / (sp + sg - (p * g).sum())
        alpha = (min(sp, sg) + ((sp - sg) / 2) ** 2) / (max(sp, sg) + ((sp - sg) / 2) ** 2)
        (xp, yp), (xg, yg) = ((np.average(x, weights=w), np.average(y, weights=w)) for w in (p, g))
        lengths = math.hypot(xp, yp), math.hypot(xg, yg)
        angle = 4 / math.pi**2 * (math.atan(yp / xp) - math.atan(yg / xg)) ** 2
        expected += sg / masks.sum().item() * (1 - alpha * iou) + (1 - min(lengths) / max(lengths) + angle) / 3
    assert sls_loss(logits, masks).item() == pytest.approx(expected, rel=1e-4)


def test_peak_loss_pulls_on_the_best_pixel_of_a_missed_target_alone():
    logits, masks = torch.full((2, 1, 8, 8), -30.0), torch.zeros(2, 1, 8, 8)
    masks[0, 0, 2:4, 2:4] = 1
    logits[0, 0, 3, 2], logits[:, 0, 7, 7] = -20, 5
    loss = peak_loss(logits.requires_grad_(), masks)
    loss.backward()
    assert loss.item() == pytest.approx(math.log(1 + math.exp(20)))
    assert logits.grad.nonzero().tolist() == [[0, 0, 3, 2]] and logits.grad.sum().item() == pytest.approx(-1)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("level", [-200.0, 0.0, 200.0])
@pytest.mark.parametrize("with_target", [False, True])
def test_losses_are_finite_on_empty_masks_and_extreme_logits(name, level, with_target):
    logits, masks = torch.full((2, 1, 8, 8), level, requires_grad=True), torch.zeros(2, 1, 8, 8)
    masks[0, 0, 0, 0] = float(with_target)
    loss = LOSSES[name](logits, masks)
    loss.backward()
    assert loss.isfinite() and logits.grad.isfinite().all()


def test_default_loss_penalises_a_false_alarm_on_an_empty_batch():
    logits = torch.full((2, 1, 16, 16), -20.0)
    logits[0, 0, 4, 4] = 20
    logits.requires_grad_()
    terms = load_recipe("default").loss.items()
    sum(weight * LOSSES[name](logits, torch.zeros_like(logits)) for name, weight in terms).backward()
    assert logits.grad[0, 0, 4, 4] > 0.01


@pytest.mark.parametrize("name", ["gidnet", "gidnet-t"])
def test_every_input_channel_reaches_the_output(name):
    frames = torch.randn(1, 3, 32, 32, requires_grad=True)
    GIDNet(MODELS[name].with_values({"in_channels": 3})).eval()(frames).sum().backward()
    assert frames.grad.abs().sum((0, 2, 3)).all()
