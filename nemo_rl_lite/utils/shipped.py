"""Finds our cache, and configs/ and kernels/, which lie inside the package in a wheel and beside it in a checkout."""

import os
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
_ROOT = _PACKAGE.parent if (_PACKAGE.parent / "kernels" / "rms_norm.cu").exists() else _PACKAGE / "_shipped"

CONFIGS = _ROOT / "configs"
KERNELS = _ROOT / "kernels"


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "nemo-rl-lite", name).expanduser()
