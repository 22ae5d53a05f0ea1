"""Recognizes a run, a checkpoint or an adapter that is named in place of a model, and says what to do."""

import json
import shlex
from contextlib import suppress
from pathlib import Path

from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from nemo_rl_lite.checkpoint.store import STATE
from nemo_rl_lite.tracking.run_folder import RECORD
from nemo_rl_lite.utils.errors import InputError


def _adapter_advice(folder: Path) -> str:
    base = "ITS_BASE_MODEL"
    with suppress(OSError, ValueError, KeyError, TypeError):
        base = json.loads((folder / ADAPTER_CONFIG_NAME).read_bytes())["base_model_name_or_path"] or base
    overrides = shlex.join([f"policy.model_name={base}", f"policy.dtensor_cfg.lora_cfg.adapter={folder}"])
    merged = folder.parent / "model"
    other = f". {merged} has it merged in" if (merged / CONFIG_NAME).exists() else ""
    return f"is a LoRA adapter. To train or evaluate it, set {overrides}{other}"


def refuse_other_folder(name: str, key: str) -> None:
    folder = Path(name)
    if not folder.is_dir() or (folder / CONFIG_NAME).exists():
        return
    export = shlex.join(["nemo-rl-lite", "export", name, "-o", "DIR"])
    if (folder / ADAPTER_CONFIG_NAME).exists():
        problem = _adapter_advice(folder)
    elif (folder / STATE).exists():
        problem = f"is a checkpoint. `{export}` makes a model of it; to resume its run, give that as output_dir"
    elif (folder / RECORD).exists() and (folder / "model").is_dir():
        problem = f"is a run. Its model is {folder / 'model'}, and `{export} --step best` gives its best checkpoint's"
    elif (folder / RECORD).exists():
        problem = f"is a run that has not finished. `{export}` makes a model of its latest checkpoint"
    else:
        return
    raise InputError(f"{key}: {name!r} {problem}")
