"""Builds kernels/cpu/ for this machine's processor on first use, and calls it. PyTorch is the fallback."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor

from nemo_rl_lite.utils.compat.torch_ops import profiler_is_enabled
from nemo_rl_lite.utils.shipped import KERNELS, cache_folder

SWITCH = "NEMO_RL_LITE_CPU_KERNELS"
_SOURCES = KERNELS / "cpu"
_DTYPES = (torch.float32, torch.bfloat16)
_Kernel = ctypes.CFUNCTYPE(None)
_FLAGS = ["-std=c++17", "-O3", "-ffp-contract=off", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC"]


def build(target: str = "native") -> ctypes.CDLL:
    """Compiles the kernels, unless they are cached, and loads them. `target` is a value for g++'s -march."""
    compiler = [os.environ.get("CXX") or "g++", *_FLAGS, f"-march={target}"]
    macros = subprocess.run([*compiler, "-dM", "-E", "-xc++", os.devnull], capture_output=True, check=True).stdout
    if b"__AVX2__" not in macros or b"__FMA__" not in macros:
        raise OSError("this processor lacks AVX2 or FMA")
    library = cache_folder("kernels") / f"{_cache_key(macros)}.so"
    if not library.exists():
        _compile(compiler, library)
    return ctypes.CDLL(str(library))


def _cache_key(macros: bytes) -> str:
    """Hashes the flags, the compiler's predefined macros and the sources.

    The macros identify the compiler and the instruction set, so that nodes of several kinds can share the cache.
    """
    digest = hashlib.sha256(" ".join(_FLAGS).encode())
    for macro in sorted(macros.splitlines()):
        digest.update(macro)
    for path in sorted(_SOURCES.iterdir()):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:32]


def _compile(compiler: list[str], library: Path) -> None:
    source = "".join(f'#include "{path.name}"\n' for path in _SOURCES.glob("*.cpp"))
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:  # several workers may build at once
        output = Path(scratch, library.name)
        command = [*compiler, f"-I{_SOURCES}", "-o", str(output), "-xc++", "-"]
        subprocess.run(command, input=source.encode(), capture_output=True, check=True)
        output.replace(library)


@functools.cache
def _library() -> ctypes.CDLL | str:
    """Returns the loaded kernels, or the reason why there are none."""
    if os.environ.get(SWITCH) == "0":
        return f"{SWITCH}=0"
    try:
        return build()
    except subprocess.CalledProcessError as error:
        first_error = re.search("error:.*", error.stderr.decode(errors="replace"))
        detail = first_error[0] if first_error else error.returncode
        return f"{error.cmd[0]} failed ({detail})"
    except OSError as error:
        return f"ours cannot be built: {error}"


def describe() -> str:
    """Says which CPU kernels are in use, for the start-up message."""
    library = _library()
    if isinstance(library, str):
        return f"PyTorch's, since {library}"
    return "built for this processor"


def has_bf16_dot() -> bool:
    """Returns whether our kernels multiply bf16 as it is. Otherwise they widen it to fp32, for the same products."""
    library = _library()
    return not isinstance(library, str) and ctypes.c_bool.in_dll(library, "has_bf16_dot").value


def supports(*tensors: Tensor) -> bool:
    """Returns whether our CPU kernels are available and take these tensors: fp32 or bf16, and not empty."""
    if torch.compiler.is_compiling():  # the compiler can fuse only PyTorch's operations
        return False
    if not all(tensor.is_cpu and tensor.dtype in _DTYPES and tensor.numel() for tensor in tensors):
        return False
    return not isinstance(_library(), str)


def _c_value(argument: Tensor | int | float | None) -> ctypes.c_void_p | ctypes.c_float | ctypes.c_long:
    if isinstance(argument, int):  # first, since most are, and a check for a tensor is slow
        return ctypes.c_long(argument)
    if isinstance(argument, float):
        return ctypes.c_float(argument)
    return ctypes.c_void_p(None if argument is None else argument.data_ptr())


@functools.cache
def _kernel(library: ctypes.CDLL, name: str) -> Callable[..., None]:
    return _Kernel.in_dll(library, name)


def call(kernel: str, *arguments: Tensor | int | float | None) -> None:
    """Calls a kernel with torch's thread count. Tensors go as raw pointers: the caller checks shapes and layout."""
    values = [_c_value(argument) for argument in (torch.get_num_threads(), *arguments)]
    library = _library()
    assert not isinstance(library, str), library
    function = _kernel(library, kernel)
    profiler_range = torch.profiler.record_function(kernel) if profiler_is_enabled() else nullcontext()
    with profiler_range:
        function(*values)
