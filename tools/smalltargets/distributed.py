"""Working as one of torchrun's processes, or alone. A process that is alone never imports torch here."""

import atexit
import gc
import os
from datetime import timedelta
from typing import Any

from smalltargets.hardware import get_core_count

PROCESS_GROUP_TIMEOUT = timedelta(days=7)  # one rank may hold a scene or a video that takes hours


def get_world_size() -> int:
    """A cluster may set WORLD_SIZE for a process that torchrun did not start, so RANK must be set too."""
    return max(int(os.environ.get("WORLD_SIZE", "1")), 1) if "RANK" in os.environ else 1


def get_rank() -> int:
    return int(os.environ["RANK"]) if get_world_size() > 1 else 0


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))


def get_rank_core_count() -> int:
    """This process's part of the machine's cores."""
    return max(get_core_count() // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1)


def init_process_group(uses_cuda: bool = False) -> None:
    """Join torchrun's group until the process exits, unless it is alone or has joined already."""
    if get_world_size() == 1:
        return
    import torch.distributed as dist

    if not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if uses_cuda else "gloo", timeout=PROCESS_GROUP_TIMEOUT)
        atexit.register(_destroy_process_group)


def gather_objects[Value](value: Value) -> list[Value]:
    """Every rank's value, on every rank. It also serves as a barrier."""
    values: list[Any] = [value] * get_world_size()
    if len(values) > 1:
        import torch.distributed as dist

        init_process_group()
        dist.all_gather_object(values, value)
    return values


def broadcast_object[Value](value: Value) -> Value:
    """Rank 0's value, on every rank."""
    return gather_objects(value)[0]


def wait_for_ranks() -> None:
    """torchrun ends all ranks when one exits with an error, which must not interrupt the one that writes."""
    gather_objects(None)


def _destroy_process_group() -> None:
    import torch.distributed as dist

    gc.collect()  # frees DDP's hold on the group, whose threads would abort the exit
    if dist.is_initialized():
        dist.destroy_process_group()
