"""Between a network and a checkpoint's arrays."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from gidnet.checkpoint import Header, load_checkpoint
from gidnet.nn.conv_norm import fold_network
from gidnet.nn.network import GIDNet
from smalltargets.errors import InputError


def get_model_arrays(model: GIDNet) -> dict[str, np.ndarray]:
    return {f"model.{name}": tensor.cpu().numpy() for name, tensor in model.state_dict().items()}


def load_model(path: Path | str) -> tuple[GIDNet, Header]:
    """The checkpoint's network, in evaluation mode, and its header."""
    header, arrays = load_checkpoint(Path(path))
    model = GIDNet(header.architecture)
    state = {name[6:]: torch.from_numpy(array) for name, array in arrays.items() if name.startswith("model.")}
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise InputError(f"the weights in {path} do not fit the network that its header describes") from error
    return model.eval(), header


def load_inference_network(path: Path) -> tuple[torch.nn.Module, Header]:
    """The checkpoint's network folded, with an output for each channel, and its header."""
    model, header = load_model(path)
    network: Any = fold_network(model)
    network.forward = network.compute_maps
    return network, header
