"""Launches the project's CUDA kernels: their own source runs, through the host shim."""

import ctypes
import functools
from pathlib import Path

import torch

from nemo_rl_lite.ops.backends import nvrtc
from nemo_rl_lite.utils.shipped import KERNELS
from tests.simulated_gpu import IS_DRY, cost, native
from tests.simulated_gpu.ledger import LEDGER
from tests.simulated_gpu.runtime import Graph

_IN_PLACE = ("adamw",)  # they also read all that they write


class Launcher:
    def __init__(self, file_name):
        from tests.support import kernels  # not before pytest has asked to rewrite its assertions

        source = KERNELS / file_name

        def build(folder):
            kernels.build_shim(source, kernels.kernel_names(source), folder)
            return folder / f"{source.stem}.so"

        shim = Path(kernels.__file__)
        sources = [source, *sorted(source.parent.glob("*.cuh")), shim, shim.with_name("host_shim.cpp")]
        self._shim = kernels.Shim(native.built(sources, build))

    def __call__(self, kernel, blocks, threads, *arguments):
        letters = self._shim.signature(kernel, blocks, arguments)
        tensors = [(letter, t) for letter, t in zip(letters, arguments, strict=True) if isinstance(t, torch.Tensor)]
        assert all(tensor.is_cuda for _, tensor in tensors), f"{kernel} was given a tensor on the host"
        read = [tensor for letter, tensor in tensors if letter == "r" or kernel.startswith(_IN_PLACE)]
        written = [tensor for letter, tensor in tensors if letter == "w"]

        def run():
            LEDGER.launch(kernel, read, written, cost.of_kernel(sum(map(cost.size, read + written))))
            if not IS_DRY:
                self._shim(kernel, blocks, threads, *arguments)

        Graph.run_or_capture("kernel", run)

    def memset(self, buffer):
        def run():
            LEDGER.launch("memset", [], [buffer], cost.of_kernel(buffer.nbytes))
            if not IS_DRY:
                ctypes.memset(buffer.data_ptr(), 0, buffer.nbytes)

        Graph.run_or_capture("memset", run)


def install():
    nvrtc.launcher = functools.cache(lambda file_name, device_index: Launcher(file_name))
