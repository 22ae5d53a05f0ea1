"""Builds and loads device.cpp. This must happen before torch is imported, which looks for CUDA only once."""

import ctypes
import functools
import hashlib
import subprocess
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from tests.simulated_gpu import IS_DRY

BUILDS = Path(__file__).parents[2] / ".gpu_sim_cache"


def built(sources, build):
    """Returns the library that `build(folder)` makes. It is kept under a hash of its sources, so it is never stale."""
    digest = hashlib.sha256(version("torch").encode() + b"".join(source.read_bytes() for source in sources))
    path = BUILDS / f"{sources[0].stem}-{digest.hexdigest()[:16]}.so"
    if not path.exists():
        BUILDS.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILDS) as folder:  # processes may build it side by side
            build(Path(folder)).replace(path)
    return path


@functools.cache
def library():
    torch = Path(find_spec("torch").origin).parent
    if (torch / "lib/libtorch_cuda.so").exists():
        raise RuntimeError("the simulated GPU needs torch's CPU build; with a CUDA build, run `make gpu-check`")
    source = Path(__file__).with_name("device.cpp")

    def build(folder):
        command = ["g++", "-std=c++20", "-shared", "-fPIC", source, "-o", folder / "device.so"]
        command += [f"-I{torch}/include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib"]
        subprocess.run([*command, "-Wl,--no-as-needed", "-lc10", "-ltorch_cpu"], check=True)
        return folder / "device.so"

    loaded = ctypes.CDLL(str(built([source], build)), ctypes.RTLD_GLOBAL)
    loaded.set_dry(IS_DRY)
    return loaded


def memory_events():
    """Yields (address, bytes) for each allocation since the last call, in order. A free has -1 bytes."""
    event = (ctypes.c_int64 * 2)()
    while library().next_memory_event(event):
        yield event[0], event[1]


def resize_storage(storage, size):
    library().resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
