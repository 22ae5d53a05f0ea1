"""Compiles a source in kernels/ with NVRTC and launches it on torch's current stream. No toolkit is needed."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch

from nemo_rl_lite.utils.shipped import KERNELS

Argument = torch.Tensor | ctypes.c_int | ctypes.c_longlong | ctypes.c_float | ctypes.c_void_p


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if int(status) != 0:
        raise RuntimeError(f"a CUDA call failed with {status!r}")
    return values[0] if values else None


def compile_cubin(file_name: str, architecture: str, *options: str) -> tuple[bytes, str]:
    """Returns the binary for an architecture such as "sm_90", and the compiler's log."""
    from cuda.bindings import nvrtc

    source = (KERNELS / file_name).read_bytes()
    headers = {path.name.encode(): path.read_bytes() for path in KERNELS.glob("*.cuh")}
    includes = len(headers), list(headers.values()), list(headers)
    program = _checked(nvrtc.nvrtcCreateProgram(source, file_name.encode(), *includes))
    try:
        flags = [flag.encode() for flag in ("--std=c++17", f"--gpu-architecture={architecture}", *options)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        if int(status) != 0:
            raise RuntimeError(f"{file_name} does not compile for {architecture}:\n{log.decode()}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin), log.decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Parameters:
    """Arguments as the driver takes them: `address` is that of an array of pointers, valid while this object lives."""

    def __init__(self, arguments: Sequence[Argument]) -> None:
        self._values = [ctypes.c_void_p(a.data_ptr()) if isinstance(a, torch.Tensor) else a for a in arguments]
        self._pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, self._values))
        self.address = ctypes.addressof(self._pointers)


class _Module:
    def __init__(self, file_name: str, device_index: int) -> None:
        from cuda.bindings import driver

        self._driver, self._device_index = driver, device_index
        major, minor = torch.cuda.get_device_capability(device_index)
        cubin, _ = compile_cubin(file_name, f"sm_{major}{minor}")
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device_index))))
        self._module = self._call(driver.cuModuleLoadData, cubin)
        self._functions: dict[str, Any] = {}

    def _call(self, function: Any, *arguments: Any) -> Any:
        # Autograd's threads may have no current context yet.
        _checked(self._driver.cuCtxPushCurrent(self._context))
        try:
            return _checked(function(*arguments))
        finally:
            _checked(self._driver.cuCtxPopCurrent())

    def _stream(self) -> Any:
        return self._driver.CUstream(torch.cuda.current_stream(self._device_index).cuda_stream)

    def __call__(self, kernel: str, blocks: int, threads: int, *arguments: Argument) -> None:
        if kernel not in self._functions:
            self._functions[kernel] = self._call(self._driver.cuModuleGetFunction, self._module, kernel.encode())
        stream, parameters = self._stream(), Parameters(arguments)
        shape = (blocks, 1, 1, threads, 1, 1)
        self._call(self._driver.cuLaunchKernel, self._functions[kernel], *shape, 0, stream, parameters.address, 0)

    def memset(self, buffer: torch.Tensor) -> None:
        """Zeroes a contiguous buffer of whole 32-bit words."""
        address = self._driver.CUdeviceptr(buffer.data_ptr())
        self._call(self._driver.cuMemsetD32Async, address, 0, buffer.nbytes // 4, self._stream())


@functools.cache
def launcher(file_name: str, device_index: int) -> _Module:
    """A function (kernel, blocks, threads, *arguments) over the file's kernels, compiled on first use."""
    return _Module(file_name, device_index)
