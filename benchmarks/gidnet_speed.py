"""GIDNet's inference and training step on a CPU, against the paper's network as written, eager and in fp32."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from timing import Comparison, run_comparisons, time_in_turns

from gidnet import Detector, GIDNet
from gidnet.architecture import MODELS
from gidnet.checkpoint import Header, save_checkpoint
from gidnet.demo import add_sensor_noise, add_target, generate_clouds
from gidnet.nn.literal import unfold_gisc
from gidnet.nn.losses import sls_loss
from gidnet.nn.state import get_model_arrays
from gidnet.scoring.baselines import apply_top_hat
from gidnet.training.crops import Batch
from gidnet.training.recipe import load_recipe
from gidnet.training.step import Step
from smalltargets.hardware import get_core_count, keep_freed_memory
from smalltargets.runtimes.devices import select_training_dtype

PEER = "Eager `gidnet`"


def generate_scenes(height, width, count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        frame = generate_clouds(rng, height, width)
        mask = add_target(frame, *rng.uniform(20, 200, 2)) | add_target(frame, *rng.uniform(20, 200, 2))
        yield add_sensor_noise(frame, rng), mask


def compare_inference():
    """From an array to targets; for the baseline and Top-Hat, only to a mask or a response."""
    paper, literal = Path("paper.safetensors"), unfold_gisc(GIDNet()).eval()
    save_checkpoint(paper, Header(MODELS["gidnet"]), get_model_arrays(GIDNet()))  # untrained weights take the same time
    baseline = torch.no_grad()(lambda frame: literal(torch.from_numpy(frame)[None, None] / 255) > 0)
    weights = {"gidnet": paper} | {name: name for name in ("gidnet-lite", "gidnet-n", "gidnet-t")}
    for height, width in ((256, 256), (512, 640)):
        [(frame, _)] = generate_scenes(height, width, 1)
        calls = {PEER: partial(baseline, frame)} | ({"Top-Hat": partial(apply_top_hat, frame)} if height == 256 else {})
        for name, path in weights.items():
            detector = Detector(path, device="cpu")
            calls[f"`{name}`"] = lambda detector=detector, frame=frame: detector(frame).targets
        peer_seconds = (seconds := time_in_turns(calls, 5)).pop(PEER)
        yield from (Comparison(f"{name}, {width}x{height}", PEER, peer_seconds, each) for name, each in seconds.items())


def compare_training():
    frames, masks = map(np.stack, zip(*generate_scenes(256, 256, 4), strict=True))
    batch = Batch(torch.tensor(frames[:, None]) / 255, torch.tensor(masks[:, None]).byte(), torch.zeros(4, dtype=int))
    literal, device = unfold_gisc(GIDNet()), torch.device("cpu")
    optimizer = torch.optim.Adagrad(literal.parameters(), 0.05)

    def run_baseline_step():
        optimizer.zero_grad()
        sls_loss(literal(batch.images), batch.labels).backward()
        optimizer.step()

    [peer_seconds] = time_in_turns({PEER: run_baseline_step}, 1).values()
    keep_freed_memory()  # as gidnet.train does; it would speed up the baseline too, so they cannot take turns
    for name in ("gidnet", "gidnet-lite"):
        step = Step(GIDNet(MODELS[name]), load_recipe("paper"), device, select_training_dtype(device))
        [seconds] = time_in_turns({name: partial(step, batch, 0.05)}, 1, warmup=2).values()
        yield Comparison(f"`{name}` training step", PEER, peer_seconds, seconds)


def compare(_):
    torch.set_num_threads(get_core_count())
    yield from compare_inference()
    yield from compare_training()


if __name__ == "__main__":
    run_comparisons(__doc__, compare)
