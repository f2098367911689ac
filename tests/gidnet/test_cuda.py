import json

import pytest
import torch

from gidnet import Detector, GIDNet, train, val
from gidnet.architecture import MODELS
from gidnet.training.crops import Batch
from gidnet.training.recipe import load_recipe
from gidnet.training.step import Step

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "adagrad"])
def test_graphed_steps_follow_eager_ones(optimizer):
    losses = []
    for graphed in (True, False):
        torch.manual_seed(0)
        recipe = load_recipe("default", [f"optimizer={optimizer}"])
        step = Step(GIDNet(MODELS["gidnet-n"]), recipe, torch.device("cuda"), torch.float32)
        step.graphed = graphed
        batches = [Batch(x, (x > 2.5).byte(), torch.zeros(4, dtype=int)) for x in torch.randn(10, 4, 1, 64, 64)]
        losses.append([step(batch, 1e-4 * number).item() for number, batch in enumerate(batches)])
    assert losses[0] == pytest.approx(losses[1], rel=0.02)


def test_half_precision_graph_finds_the_cpus_targets(scene):
    on_gpu, on_cpu = Detector(device="cuda"), Detector(device="cpu", precision="fp32")
    for seed in range(6):
        frame = scene([(30 + 20 * seed, 50)], seed=seed)
        (detections,), (expected,) = on_gpu(frame).targets, on_cpu(frame).targets
        assert (detections.x, detections.y) == pytest.approx((expected.x, expected.y), abs=0.25)


def test_training_on_crops_sampled_on_the_gpu_learns(tiny_arguments, demo_set, capsys):
    changes = ["lr=0.02", "settle=0.3", "noise=0.01", "blur=0.5", "tone=0.2", "restretch=0.1", "invert=0.05"]
    train.main([*tiny_arguments, *changes, "--device", "cuda", "--epochs", "30", "--out", "run"])
    capsys.readouterr()
    val.main(["--data", str(demo_set), "--weights", "run/model.safetensors", "--json"])
    assert json.loads(capsys.readouterr().out)["IoU"] > 60
