"""Converts NeMo RL's datasets and environments."""

from typing import Any

from nemo_rl_lite.cli.nemo_rl.conversion import Conversion

_PROBLEMS = {"prompt": "problem", "completion": "answer"}
# Its named datasets whose rows we read as they are on the hub.
_ON_THE_HUB: dict[str, dict[str, Any]] = {
    "AIME2024": {"dataset_name": "HuggingFaceH4/aime_2024", "split": "train", "columns": _PROBLEMS},
    "DAPOMath17K": {"dataset_name": "BytedTsinghua-SIA/DAPO-Math-17k", "split": "train"},
    "DAPOMathAIME2024": {"dataset_name": "BytedTsinghua-SIA/AIME-2024", "split": "train"},
    "DeepScaler": {"dataset_name": "agentica-org/DeepScaleR-Preview-Dataset", "split": "train", "columns": _PROBLEMS},
    "GSM8K": {"dataset_name": "openai/gsm8k", "subset": "main", "split": "train"},
    "gsm8k": {"dataset_name": "openai/gsm8k", "subset": "main", "split": "train"},
    "OpenMathInstruct-2": {
        "dataset_name": "nvidia/OpenMathInstruct-2",
        "split": "train_1M",
        "columns": {"prompt": "problem", "completion": "expected_answer"},
    },
    "squad": {
        "dataset_name": "rajpurkar/squad",
        "split": "train",
        "columns": {"system": "context", "prompt": "question", "input": None, "completion": "answers.text.0"},
    },
    "tulu3_sft_mixture": {"dataset_name": "allenai/tulu-3-sft-mixture", "split": "train"},
    "Tulu3Preference": {"dataset_name": "allenai/llama-3.1-tulu-3-8b-preference-mixture", "split": "train"},
}
_OF_FILES = (None, "ResponseDataset", "BinaryPreferenceDataset", "PreferenceDataset", "openai_format")
_FILE_ENDINGS = (".json", ".jsonl", ".csv", ".parquet", ".arrow", ".txt")
_COLUMN_KEYS = {
    "input_key": "prompt",
    "prompt_key": "prompt",
    "output_key": "completion",
    "chosen_key": "chosen",
    "rejected_key": "rejected",
    "chat_key": "messages",
    "system_key": "system",
}
_PLAIN_PROCESSORS = (None, "sft_processor", "math_hf_data_processor", "math_data_processor")
_DROPPED = {
    "prompt_file": "prompts are not wrapped in its text; put its instruction in data.system_prompt, or in the data",
    "system_prompt_file": "put its text in data.system_prompt",
    "seed": "the algorithm's seed splits the data",
    "repeat": "each example is scored once; num_val_generations_per_prompt samples it several times",
}


def _origin(conversion: Conversion, key: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Takes the keys that say where a dataset is, and returns ours."""
    name = settings.pop("dataset_name", None)
    choice = {part: settings.pop(part) for part in ("subset", "split") if settings.get(part)}
    if name in _ON_THE_HUB:
        conversion.note(f"{key}.dataset_name", f"{name} is read from the hub's {_ON_THE_HUB[name]['dataset_name']}")
        return _ON_THE_HUB[name] | choice
    path = settings.pop("data_path", None) if name in _OF_FILES else None
    if isinstance(path, str) and not path.endswith(_FILE_ENDINGS) and path.count("/") == 1 and path[0] not in "./~":
        return {"dataset_name": path, "split": "train"} | choice
    if path:
        return {"data_path": path}
    stand_in = f"{name or 'data'}.{key.split('.')[1]}.jsonl"  # so that a run cannot start on other data
    conversion.note(key, f"there is no reader for {name}; write its text to {stand_in}, in a format of docs/data.md")
    return {"data_path": stand_in}


def _source(conversion: Conversion, key: str, settings: dict[str, Any], environments: set[str]) -> dict[str, Any]:
    source = _origin(conversion, key, settings)
    columns = dict(source.pop("columns", {}))
    columns |= {ours: settings.pop(theirs) for theirs, ours in _COLUMN_KEYS.items() if settings.get(theirs)}
    if conversion.get("policy.generation.backend") and "completion" in columns:
        columns["answer"] = columns["completion"]  # what a sampled reply is compared with
    if settings.get("env_name"):
        environments.add(settings.pop("env_name"))
    if settings.get("processor") in _PLAIN_PROCESSORS:
        settings.pop("processor", None)
    for name, value in settings.items():
        if value is not None:
            conversion.note(f"{key}.{name}={value}", f"dropped; {_DROPPED.get(name, 'there is nothing like it')}")
    return source | ({"columns": columns} if columns else {})


def _hold_out(conversion: Conversion, size: float, has_validation: bool) -> None:
    key = "data.train.split_validation_size"
    if has_validation:
        conversion.note(key, "dropped, since data.validation names other data; all of the training data is trained on")
    elif size < 1:
        conversion.ours["data.validation_fraction"] = size
        conversion.note(key, "data.validation_fraction holds out that share of the prompts, and other ones")
    else:
        conversion.ours |= {"data.validation_fraction": 0.05, "data.validation.max_rows": int(size)}
        conversion.note(key, f"5% of the prompts are held out, and at most {size} of them are scored")


def _rewards(conversion: Conversion, environments: set[str]) -> None:
    name = conversion.algorithm
    rewards = []
    for environment in sorted(environments):
        if environment == "math":
            rewards.append("math")
            conversion.note("env.math", "the reward math reads answers by the rules of docs/rewards.md")
        elif environment == "reward_model" and conversion.get("env.reward_model.model_name"):
            rewards.append(f"model:{conversion.take('env.reward_model.model_name')}")
        else:
            rewards.append(f"{environment.replace('-', '_')}.py:reward")
            conversion.note(f"env.{environment}", f"write it as the function {rewards[-1]}; see docs/rewards.md")
    if len(rewards) > 1:
        conversion.note("env", "every reward is given to every source; a reward may return None for a row")
    if not rewards and name == "grpo":
        rewards = ["rewards.py:reward"]
        conversion.note("env", f"no dataset names an environment; write the reward as {rewards[0]}")
    if rewards:
        conversion.ours[f"{name}.rewards"] = rewards
    if conversion.get(f"{name}.max_rollout_turns", 1) > 1:
        conversion.ours[f"{name}.environment"] = "environment.py:Environment"
        conversion.note(f"{name}.max_rollout_turns", "write what answers the model as environment.py:Environment")


def convert_data(conversion: Conversion) -> None:
    shared = conversion.take_section("data.default")
    environments: set[str] = set()
    splits: dict[str, list[dict[str, Any]]] = {}
    held_out = 0
    for split in ("train", "validation"):
        key = f"data.{split}"
        given = conversion.take(key) or ([{}] if split == "train" else [])
        datasets = [shared | dataset for dataset in (given if isinstance(given, list) else [given])]
        for dataset in datasets:
            default_size = 0.05 if dataset.get("dataset_name") in ("OpenMathInstruct-2", "tulu3_sft_mixture") else 0
            size = dataset.pop("split_validation_size", default_size)
            held_out = held_out or (size if split == "train" else 0)
        splits[split] = [_source(conversion, key, dataset, environments) for dataset in datasets]

    sources = [source for own in splits.values() for source in own]
    share_columns = all(source.get("columns") == sources[0].get("columns") for source in sources)
    for split, own in splits.items():
        if len(own) == 1 and share_columns:
            conversion.ours |= {
                "data.columns" if name == "columns" else f"data.{split}.{name}": value for name, value in own[0].items()
            }
        elif own:
            conversion.ours[f"data.{split}.sources"] = [
                {"name": f"{split}_{index}", **one} for index, one in enumerate(own)
            ]
    if held_out:
        _hold_out(conversion, held_out, bool(splits["validation"]))
    if conversion.get("policy.generation.backend"):
        _rewards(conversion, environments)
