"""Builds kernels/cpu/ for this machine's processor on first use, and calls it. PyTorch serves where that fails."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor

from nemo_rl_lite.utils.shipped import KERNELS, cache_folder

SWITCH = "NEMO_RL_LITE_CPU_KERNELS"
_FLAGS = ["-std=c++17", "-O3", "-ffp-contract=off", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC"]


def build(target: str = "native") -> ctypes.CDLL:
    """`target` is a processor, by its name in g++."""
    folder, compiler = KERNELS / "cpu", [os.environ.get("CXX") or "g++", *_FLAGS, f"-march={target}"]
    # The macros name the compiler and the instruction set, so that nodes of several kinds can share the cache.
    macros = subprocess.run([*compiler, "-dM", "-E", "-xc++", os.devnull], capture_output=True, check=True).stdout
    if b"__AVX2__" not in macros or b"__FMA__" not in macros:
        raise OSError("this processor lacks AVX2 or FMA")
    parts = [" ".join(_FLAGS).encode(), *sorted(macros.splitlines()), *map(Path.read_bytes, sorted(folder.iterdir()))]
    library = cache_folder("kernels") / f"{hashlib.sha256(b''.join(parts)).hexdigest()[:32]}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:  # workers may build it side by side
            made, source = Path(scratch, library.name), "".join(f'#include "{p.name}"\n' for p in folder.glob("*.cpp"))
            command = [*compiler, f"-I{folder}", "-o", str(made), "-xc++", "-"]
            subprocess.run(command, input=source.encode(), capture_output=True, check=True)
            made.replace(library)
    return ctypes.CDLL(str(library))


@functools.cache
def _library() -> ctypes.CDLL | str:
    """Or why there is none."""
    if os.environ.get(SWITCH) == "0":
        return f"{SWITCH}=0"
    try:
        return build()
    except subprocess.CalledProcessError as error:
        found = re.search("error:.*", error.stderr.decode(errors="replace"))
        return f"{error.cmd[0]} failed ({found[0] if found else error.returncode})"
    except OSError as error:
        return f"ours cannot be built: {error}"


def describe() -> str:
    return f"PyTorch's, since {reason}" if isinstance(reason := _library(), str) else "built for this processor"


def supports(*tensors: Tensor) -> bool:
    """A traced graph keeps PyTorch's operations, which the compiler can see into."""
    if torch.compiler.is_compiling() or not all(t.is_cpu and t.dtype == torch.float32 and t.numel() for t in tensors):
        return False
    return not isinstance(_library(), str)


def call(kernel: str, *arguments: Tensor | int | float) -> None:
    """Tensors go as bare pointers, so the caller answers for their shapes and layout."""
    values = [
        ctypes.c_void_p(a.data_ptr())
        if isinstance(a, Tensor)
        else ctypes.c_float(a)
        if isinstance(a, float)
        else ctypes.c_long(a)
        for a in (torch.get_num_threads(), *arguments)
    ]
    with torch.profiler.record_function(kernel) if torch.autograd._profiler_enabled() else nullcontext():
        getattr(_library(), kernel)(*values)
