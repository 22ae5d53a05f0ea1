"""Locates configs/, kernels/ and the user's cache folder."""

import os
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
_IS_CHECKOUT = (_PACKAGE.parent / "kernels" / "rms_norm.cu").exists()
_ROOT = _PACKAGE.parent if _IS_CHECKOUT else _PACKAGE / "_shipped"  # a wheel holds them inside the package

CONFIGS = _ROOT / "configs"
KERNELS = _ROOT / "kernels"


def cache_folder(name: str) -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(root, "nemo-rl-lite", name).expanduser()
