"""Talks to a model in the terminal, with the template, system prompt and stop tokens that it was trained with."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, TextStreamer

from nemo_rl_lite.config.schema import RunConfig
from nemo_rl_lite.data.chat.encoder import ChatEncoder
from nemo_rl_lite.data.chat.messages import Message
from nemo_rl_lite.data.readers.rows import BadExample
from nemo_rl_lite.model.pretrained import load_model_config, position_limit, quiet_transformers, unreadable_weights
from nemo_rl_lite.model.score import refuse_classifier
from nemo_rl_lite.model.towers import auto_class
from nemo_rl_lite.model.transforms.hybrid import keep_gpu_kernels_to_gpus
from nemo_rl_lite.runner.prepare import load_encoder
from nemo_rl_lite.tracking.model_card import read_model_card
from nemo_rl_lite.tracking.run_folder import model_of
from nemo_rl_lite.tracking.stored_settings import usable_settings
from nemo_rl_lite.utils.terminal import say, stream_result, warn

RESET = "/reset"


class _Streamer(TextStreamer):
    def __init__(self, encoder: ChatEncoder) -> None:
        super().__init__(encoder.tokenizer, clean_up_tokenization_spaces=False)
        self._stop_ids = encoder.stop_ids

    def put(self, ids: torch.Tensor) -> None:
        is_prompt = ids.dim() == 2
        if not is_prompt and int(ids) not in self._stop_ids:
            super().put(ids)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        stream_result(text + "\n" * stream_end)


def _lines() -> Iterator[str]:
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line


def _load(name: str) -> Any:
    config = load_model_config(name, "chat")
    refuse_classifier(config, "chat", name)
    try:
        model = auto_class(config).from_pretrained(name, config=config, dtype="auto", trust_remote_code=False)
    except Exception as error:  # the hub's client and each file format raise their own kinds
        raise unreadable_weights(name, None, error) from None
    keep_gpu_kernels_to_gpus(model)
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


def _encoder(name: str, settings: dict[str, Any]) -> ChatEncoder:
    """Returns an encoder with the model's own template, which is the run's, and with the run's use of it."""
    policy = {"model_name": name, "tokenizer": {"chat_template_kwargs": settings["template_kwargs"]}}
    config = RunConfig.model_validate({"policy": policy, "data": {"special_tokens": settings["special_tokens"]}})
    encoder = load_encoder(config).encoder
    encoder.stop_ids = sorted({*encoder.stop_ids, *settings["stop_token_ids"]})
    return encoder


def _trained_with(name: str) -> dict[str, Any]:
    """Returns the settings that decide a conversation: the run's, or the defaults for a model that is not ours."""
    card = read_model_card(Path(name))
    settings = usable_settings(card) if card else {}
    data = settings.get("data", {})
    policy = settings.get("policy", {})
    generation = policy.get("generation", {})
    return {
        "template_kwargs": policy.get("tokenizer", {}).get("chat_template_kwargs", {}),
        "special_tokens": data.get("special_tokens", "auto"),
        "system_prompt": data.get("system_prompt"),
        "stop_token_ids": generation.get("stop_token_ids") or (),
        "stop_strings": generation.get("stop_strings"),
    }


def run_chat(name: str, system: str | None, temperature: float, max_new_tokens: int) -> None:
    """Answers each line of the standard input."""
    quiet_transformers()
    name = model_of(name)
    model = _load(name)
    settings = _trained_with(name)
    encoder = _encoder(name, settings)
    system = system or settings["system_prompt"]
    opening: list[Message] = [{"role": "system", "content": system}] if system else []
    # In place of the model's own, whose penalties and filters would apply unasked.
    model.generation_config = GenerationConfig(
        eos_token_id=encoder.stop_ids, pad_token_id=encoder.stop_ids[0], stop_strings=settings["stop_strings"]
    )
    sampling = {"do_sample": True, "temperature": temperature, "top_k": None} if temperature else {}
    limit = position_limit(model.config, samples=False) or sys.maxsize
    say(f"Each line is a message, and {RESET} starts again. Ctrl-D ends")

    messages = opening
    for line in _lines():
        if line.strip() == RESET:
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            prompt = encoder.prompt_ids(asked)
            if len(prompt) >= limit:
                raise BadExample(f"makes the conversation longer than the model's {limit} tokens; {RESET} starts again")
        except BadExample as problem:
            warn(f"that message {problem}")
            continue
        room = min(max_new_tokens, limit - len(prompt))
        ids = torch.tensor([prompt], device=model.device)
        options = {"streamer": _Streamer(encoder), "tokenizer": encoder.tokenizer, "max_new_tokens": room, **sampling}
        reply = model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()
        if len(reply) == room and reply[-1] not in encoder.stop_ids:
            say(f"(cut off after {room} tokens; see --max-new-tokens)")
        text = encoder.opened_reasoning(prompt) + encoder.reply_text(reply)
        messages = [*asked, {"role": "assistant", "content": text}]
