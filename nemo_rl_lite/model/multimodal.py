"""Exports a multimodal model as its original checkpoint, with the trained weights in place of the old ones."""

import copy
import json
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load, save_file
from torch import Tensor
from transformers import AutoModelForMultimodalLM, PreTrainedConfig, PreTrainedModel
from transformers.utils import CONFIG_NAME, cached_file

from nemo_rl_lite.model.lazy import LazyTensor, as_stored, read, stored_names
from nemo_rl_lite.model.pretrained import load_model_config, open_model
from nemo_rl_lite.model.towers import parent_name
from nemo_rl_lite.model.transforms.lora import PEFT_PREFIX, stock_name
from nemo_rl_lite.model.weight_files import WeightFiles
from nemo_rl_lite.utils.compat.transformers import as_in_checkpoint

ORIGINAL = "original_checkpoint"  # the attribute in which a multimodal model keeps its `Original`
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
)


@dataclass(frozen=True)
class Original:
    """A multimodal checkpoint, and where the first rank has its files."""

    config: PreTrainedConfig
    config_path: Path
    weight_paths: list[str]
    processor_paths: list[Path]
    has_new_tokens: bool  # the embeddings and the head then differ from the files', trained or not

    @classmethod
    def find(cls, name: str, revision: str | None, files: WeightFiles, has_new_tokens: bool) -> "Original":
        """Finds the files at start-up, so that the export needs no network."""
        found = []
        for file in _PROCESSOR_FILES:
            with suppress(OSError):  # each model has only some
                found.append(cached_file(name, file, revision=revision))
        return cls(
            config=load_model_config(name, revision=revision),
            config_path=Path(cached_file(name, CONFIG_NAME, revision=revision)),
            weight_paths=files.paths,
            processor_paths=[Path(path) for path in found if path],
            has_new_tokens=has_new_tokens,
        )


def names_in_use(model: PreTrainedModel) -> set[str]:
    """Returns the names in the files of all that a model of lazy weights holds."""
    names: set[str] = set()
    for name, tensor in model.state_dict().items():
        names.update(stored_names(tensor) or as_in_checkpoint(model, {name: tensor}))
    return names


def _tied_copies(model: PreTrainedModel, files: WeightFiles) -> dict[str, str]:
    """Maps each copy of a tied embedding that the files hold to the name under which the embedding was loaded."""
    table = model.get_input_embeddings().weight
    if table is not model.get_output_embeddings().weight:
        return {}
    read_stored = files.reader()
    copies = {}
    for loaded in stored_names(table):
        for name, meta in files.meta.items():
            if name != loaded and meta.shape == table.shape and torch.equal(read_stored(name), read_stored(loaded)):
                copies[name] = loaded
    return copies


def describe_frozen(model: PreTrainedModel, files: WeightFiles) -> str:
    """Says what the files hold besides a model of lazy weights."""
    sizes: Counter[str] = Counter()
    for name in sorted(files.meta.keys() - names_in_use(model) - _tied_copies(model, files).keys()):
        part = name.removeprefix("model.").partition(".")[0]
        sizes[part] += files.meta[name].numel()
    parts = ", ".join(f"{part} ({size:,} parameters)" for part, size in sizes.items()) or "nothing"
    return f"Multimodal: trains on text only. Frozen, not loaded, and exported unchanged: {parts}"


def _in_stored_form(stock: PreTrainedModel, old: dict[str, Tensor], new: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns some new weights under the names and in the shapes of the files."""
    overwritten = {stored for name in new for stored in stored_names(old[name])}
    replacements = []
    for name, tensor in old.items():
        if not isinstance(tensor, LazyTensor):
            continue
        if name in new:
            replacements.append((tensor, new[name]))
        elif not overwritten.isdisjoint(stored_names(tensor)):  # the files fuse it with a new one
            replacements.append((tensor, read(tensor)))
    converted_in_memory = {name: values for name, values in new.items() if not isinstance(old[name], LazyTensor)}
    return as_stored(replacements) | as_in_checkpoint(stock, converted_in_memory)


def original_tensors(original: Original, groups: Iterable[dict[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Yields every tensor of the original files: from the groups of changed weights, or else as it was."""
    files = WeightFiles(original.weight_paths)
    stock = open_model(original.config, files)
    old = dict(stock.named_parameters())
    copies = _tied_copies(stock, files)
    unchanged = set(files.meta)
    for group in groups:
        stored = _in_stored_form(stock, old, group)
        stored |= {name: stored[loaded].clone() for name, loaded in copies.items() if loaded in stored}
        unchanged -= stored.keys()
        yield from stored.items()
    for name in sorted(unchanged):
        yield name, files.reader()(name).clone()


def save_settings(original: Original, model: PreTrainedModel, dtype: torch.dtype, folder: Path) -> None:
    """Saves the original's config, with the new dtype and vocabulary, and its processor's files."""
    config = json.loads(original.config_path.read_bytes())
    dtype_name = str(dtype).removeprefix("torch.")
    config["dtype"] = dtype_name
    for part in (config, *(value for value in config.values() if isinstance(value, dict))):
        part.update({key: dtype_name for key in ("dtype", "torch_dtype") if key in part})
    if original.has_new_tokens:
        vocabulary = model.config.get_text_config().vocab_size
        config.get("text_config", config)["vocab_size"] = vocabulary
        if "vocab_size" in config:
            config["vocab_size"] = vocabulary
    (folder / CONFIG_NAME).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    model.generation_config.save_pretrained(folder)
    for path in original.processor_paths:
        shutil.copyfile(path, folder / path.name)


def fit_adapter_to_original(original: Original, model: PreTrainedModel, folder: Path) -> None:
    """Rewrites a saved adapter, so that peft puts it on the original's language model and not on its towers.

    Where transformers also loads the language model alone, under other names, the adapter gets both sets of names.
    """
    with torch.device("meta"):
        whole = AutoModelForMultimodalLM.from_config(copy.deepcopy(original.config))
    ours = f"{parent_name(model, model.get_input_embeddings())}."
    theirs = f"{parent_name(whole, whole.get_input_embeddings())}."

    def spellings(name: str) -> list[str]:
        return sorted({name, theirs + name.removeprefix(ours)}) if name.startswith(ours) else [name]

    # peft shortens a long list of targets to suffixes, which a tower's modules may have too.
    settings_path = folder / "adapter_config.json"
    settings = json.loads(settings_path.read_bytes())
    modules = [stock_name(name) for name, _ in model.named_modules()]
    suffixes = tuple(f".{target}" for target in settings["target_modules"])
    targets = {"target_modules": [name for name in modules if f".{name}".endswith(suffixes)]}
    targets |= {key: settings.get(key) or [] for key in ("target_parameters", "modules_to_save")}
    for key, names in targets.items():
        settings[key] = [spelling for name in names for spelling in spellings(name)] or None
    settings_path.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")

    weights_path = folder / "adapter_model.safetensors"
    weights = {}
    for name, weight in load(weights_path.read_bytes()).items():
        for spelling in spellings(name.removeprefix(PEFT_PREFIX)):
            weights[PEFT_PREFIX + spelling] = weight.clone()
    save_file(weights, weights_path, {"format": "pt"})
