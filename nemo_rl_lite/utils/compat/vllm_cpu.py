"""Lets vLLM's models be imported on a CPU installation. Tested with vLLM 0.31, by tests/compat/test_vllm.py."""

import importlib
import sys
from importlib.util import find_spec
from types import ModuleType

# vLLM's Qwen3.5 and its multimodal models import these, which import torchvision and use it only on images.
_IMAGE_PROCESSORS = ("qwen2_vl", "gemma3", "pixtral")
_TORCHVISION = ("torchvision", "torchvision.transforms", "torchvision.transforms.v2")


def _import_image_processors() -> None:
    """Imports transformers' image processors against an empty torchvision, if there is no real one."""
    if find_spec("torchvision"):
        return
    importlib.import_module("transformers.image_processing_backends")  # which must see that there is none
    empty = ModuleType("torchvision")
    vars(empty)["functional"] = None
    sys.modules.update(dict.fromkeys(_TORCHVISION, empty))
    try:
        for name in _IMAGE_PROCESSORS:
            importlib.import_module(f"transformers.models.{name}.image_processing_{name}")
    finally:
        for name in _TORCHVISION:
            del sys.modules[name]


def _inspect_models_here() -> None:
    """Makes vLLM inspect a model's class in this process. It starts another, only so as not to initialize CUDA."""
    from vllm.model_executor.models import registry

    vars(registry)["_run_in_subprocess"] = lambda function: function()


def prepare_imports() -> None:
    """Call it in each of vLLM's processes, before that imports a model."""
    _import_image_processors()
    _inspect_models_here()
