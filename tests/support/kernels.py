"""Builds a source in kernels/ for the host shim, and reads what the CUDA compilers say of it."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from nemo_rl_lite.ops.backends import nvrtc
from nemo_rl_lite.utils.shipped import KERNELS

ARCHITECTURES = ["sm_80", "sm_90", "sm_100"]
_LETTERS = {ctypes.c_float: "f", ctypes.c_int: "i", ctypes.c_longlong: "l"}


class Shim:
    """Launches a source's kernels on the host, as `nvrtc.launcher` does on a GPU."""

    def __init__(self, library):
        self._library = ctypes.CDLL(str(library))
        self._library.signature.restype = ctypes.c_char_p

    def signature(self, kernel, blocks, arguments):
        """Checks a launch, and returns host_shim.cpp's letter for each parameter. The driver checks no argument."""
        letters = self._library.signature(kernel.encode()).decode()
        given = "".join(_LETTERS.get(type(argument), "*") for argument in arguments)
        assert given == re.sub("[rw]", "*", letters), f"{kernel} takes {letters!r}, and was given {given!r}"
        assert 0 < blocks < 2**31
        return letters

    def __call__(self, kernel, blocks, threads, *arguments):
        self.signature(kernel, blocks, arguments)
        parameters = nvrtc.Parameters(arguments)
        assert self._library.launch(kernel.encode(), blocks, threads, ctypes.c_void_p(parameters.address)) == 0


def kernel_names(source):
    command = ["g++", "-E", "-P", "-xc++", source]
    expanded = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return re.findall(r"__launch_bounds__\(\w+\)\s+(\w+)", expanded)


def build_shim(source, names, folder):
    if not shutil.which("g++"):
        pytest.skip("the host shim needs g++")
    library = folder / f"{source.stem}.so"
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-gnu-unique"]
    # A misaligned 16-byte access faults on a GPU, so it must here too.
    flags += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
    flags += [f'-DSOURCE="{source}"', "-DKERNELS=" + " ".join(f"X({name})" for name in names)]
    subprocess.run(["g++", *flags, Path(__file__).with_name("host_shim.cpp"), "-o", library], check=True)
    return Shim(library)


def with_fault(source, right, wrong, folder):
    """Returns the source's place in a copy of kernels/ that says `wrong` wherever the real one says `right`."""
    texts = {path.name: path.read_text() for path in (source, *KERNELS.glob("*.cuh"))}
    assert any(right in text for text in texts.values())
    for name, text in texts.items():
        (folder / name).write_text(text.replace(right, wrong))
    return folder / source.name


def assert_no_spills(log, names):
    assert sorted(re.findall(r"Compiling entry function '(\w+)'", log)) == sorted(names)
    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", log)
    assert len(frames) >= len(names)
    assert set(frames) == {("0", "0", "0")}


def ptx_of_kernels(source, names, architecture, folder):
    """Compiles with nvcc, which must not spill."""
    command = ["nvcc", "-std=c++17", f"-arch={architecture}", "-cubin", "-Xptxas=-v", "--keep", source]
    assert_no_spills(subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stderr, names)
    entries = next(folder.glob("*.ptx")).read_text().split(".entry ")[1:]
    kernels = {entry.partition("(")[0]: entry for entry in entries}
    assert sorted(kernels) == sorted(names)
    return kernels
