"""The torch device and number format to compute in."""

import torch

from smalltargets.distributed import get_local_rank
from smalltargets.errors import InputError
from smalltargets.hardware import cpu_has_bf16

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def select_device(name: str | int | None) -> torch.device:
    """`name` is a torch device or a GPU's index. By default, and for plain `cuda`, each rank gets its own GPU."""
    gpu_count = torch.cuda.device_count()
    if name is None or (name == "cuda" and gpu_count):
        return torch.device(f"cuda:{get_local_rank() % gpu_count}" if gpu_count else "cpu")
    try:
        device = torch.device(f"cuda:{name}" if str(name).isdecimal() else str(name))
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"device={name} cannot be used ({str(error).splitlines()[0]}): expected cpu, or one of {gpu_count} GPUs"
        ) from error
    return device


def select_training_dtype(device: torch.device, precision: str = "auto") -> torch.dtype:
    if precision != "auto":
        return DTYPES[precision]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if device.type == "cpu" and cpu_has_bf16() else torch.float32
