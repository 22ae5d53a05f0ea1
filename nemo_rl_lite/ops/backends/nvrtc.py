"""Compiles a source in kernels/ with NVRTC and launches it on torch's current stream. No toolkit is needed."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch

from nemo_rl_lite.utils.shipped import KERNELS

Argument = torch.Tensor | ctypes.c_int | ctypes.c_longlong | ctypes.c_float | ctypes.c_void_p


def _checked(result: tuple[Any, ...]) -> Any:
    """Unpacks a cuda-bindings result: raises if its status is an error, and returns its value if it has one."""
    status, *values = result
    if int(status) != 0:
        raise RuntimeError(f"a CUDA call failed with {status!r}")
    return values[0] if values else None


def compile_cubin(file_name: str, architecture: str, *options: str) -> tuple[bytes, str]:
    """Compiles a source for an architecture such as "sm_90". Returns the binary and the compiler's log."""
    from cuda.bindings import nvrtc

    source = (KERNELS / file_name).read_bytes()
    headers = {path.name.encode(): path.read_bytes() for path in KERNELS.glob("*.cuh")}
    program = _checked(
        nvrtc.nvrtcCreateProgram(source, file_name.encode(), len(headers), list(headers.values()), list(headers))
    )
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


def _c_value(argument: Argument) -> ctypes.c_int | ctypes.c_longlong | ctypes.c_float | ctypes.c_void_p:
    return ctypes.c_void_p(argument.data_ptr()) if isinstance(argument, torch.Tensor) else argument


class Parameters:
    """Packs a kernel's arguments for the driver, as an array of pointers at `address`, valid while this lives."""

    def __init__(self, arguments: Sequence[Argument]) -> None:
        self._values = [_c_value(argument) for argument in arguments]
        pointer_array = ctypes.c_void_p * len(arguments)
        self._pointers = pointer_array(*map(ctypes.addressof, self._values))
        self.address = ctypes.addressof(self._pointers)


class _Module:
    """One source's kernels, compiled and loaded on one device."""

    def __init__(self, file_name: str, device_index: int) -> None:
        from cuda.bindings import driver

        self._driver = driver
        self._device_index = device_index
        major, minor = torch.cuda.get_device_capability(device_index)
        cubin, _ = compile_cubin(file_name, f"sm_{major}{minor}")
        device = _checked(driver.cuDeviceGet(device_index))
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(device))
        self._module = self._call(driver.cuModuleLoadData, cubin)
        self._functions: dict[str, Any] = {}

    def _call(self, function: Any, *arguments: Any) -> Any:
        """Calls a driver function in the device's context, since autograd's threads may have no current one yet."""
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
        function = self._functions[kernel]
        stream = self._stream()
        parameters = Parameters(arguments)
        grid = (blocks, 1, 1)
        block = (threads, 1, 1)
        shared_bytes = 0
        self._call(self._driver.cuLaunchKernel, function, *grid, *block, shared_bytes, stream, parameters.address, 0)

    def memset(self, buffer: torch.Tensor) -> None:
        """Zeroes a contiguous buffer of whole 32-bit words."""
        address = self._driver.CUdeviceptr(buffer.data_ptr())
        self._call(self._driver.cuMemsetD32Async, address, 0, buffer.nbytes // 4, self._stream())


@functools.cache
def launcher(file_name: str, device_index: int) -> _Module:
    """Compiles a source on first use. Returns a function (kernel, blocks, threads, *arguments) that launches it."""
    return _Module(file_name, device_index)
