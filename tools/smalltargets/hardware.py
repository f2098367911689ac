"""What this machine's processor offers."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUP_ROOT, _CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def get_core_count() -> int:
    """Cores that this process may use, by its affinity and its container's CPU quota."""
    return min([os.process_cpu_count() or 1, *_read_cpu_quotas()])


def _read_cpu_quotas() -> Iterator[int]:
    """In cores, rounded up, of this process's cgroup and those above it."""
    memberships = _CGROUP_MEMBERSHIP.read_text().splitlines() if _CGROUP_MEMBERSHIP.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in memberships):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)  # versions 1 and 2
        for level in (relative := Path(group.lstrip("/")), *relative.parents):
            with suppress(OSError, ValueError):  # no such controller, or "max"
                text = " ".join((_CGROUP_ROOT / controllers / level / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield math.ceil(quota / period)


def get_cpu_name() -> str:
    return _read_cpuinfo("model name") or platform.processor() or platform.machine()


def get_cpu_flags() -> list[str]:
    return _read_cpuinfo("flags").split()


def cpu_has_bf16() -> bool:
    """Whether bf16 runs in hardware. Emulated, it is slower than fp32."""
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(get_cpu_flags())


def _read_cpuinfo(key: str) -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(key)), "")


def has_gpu_driver() -> bool:
    """Whether asking torch for a GPU is worth the seconds that importing it takes."""
    if Path("/dev/kfd").exists():  # AMD's
        return True
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    return True


def keep_freed_memory() -> None:
    """Stop glibc handing large blocks back to the system, which then zeroes them again at every training step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)
