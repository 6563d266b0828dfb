"""Settings of the whole process that speed up networks on a CPU."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_may_tune = False


def claim_process() -> None:
    """Say that this process is FedGen's own. A program that imports FedGen keeps its allocator."""
    global _may_tune
    _may_tune = True
    # The idle threads of PyTorch and OpenBLAS would spin, and take the cores of those that work.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")  # 2 ** 20 cycles, in place of 2 ** 28


def keep_freed_memory() -> None:
    """Let glibc keep up to 2 GB of freed memory for reuse, if this process is FedGen's own.

    By default it hands the activations back to the system after each step, and a deep ResNet
    then spends a quarter of its time having the same pages mapped and zeroed again.
    """
    if _may_tune and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 32 << 20)
        mallopt(_TRIM_THRESHOLD, 2**31 - 1)


def return_freed_memory() -> None:
    """Hand all that glibc has kept back to the system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
