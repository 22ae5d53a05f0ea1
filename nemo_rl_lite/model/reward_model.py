"""A Hugging Face reward model: a sequence classifier with one output, which a worker holds whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from nemo_rl_lite.model.score import is_classifier
from nemo_rl_lite.utils.errors import InputError, summarize

Conversation = list[dict[str, Any]]


def check_reward_model(key: str, name: str) -> None:
    """Raises InputError unless a model's config and tokenizer are those of a reward model. It reads no weights."""
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub's client, JSON and each config class raise their own kinds
        raise InputError(f"{key}: {name!r} is no folder or readable hub id of a model: {summarize(error)}") from None
    if not is_classifier(config) or config.num_labels != 1:
        raise InputError(f"{key}: {name!r} is not a reward model, which is a sequence classifier with one label")
    if not (tokenizer.chat_template or tokenizer.sep_token):
        raise InputError(f"{key}: {name!r} has no chat template, so it is not known how it reads a conversation")


class RewardModel:
    """Scores conversations. It waits in host memory, and is on a GPU only while it runs."""

    def __init__(self, name: str, device: torch.device, dtype: torch.dtype, max_batch_tokens: int) -> None:
        self._device = device
        self._max_batch_tokens = max_batch_tokens
        self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        try:
            self._model, report = AutoModelForSequenceClassification.from_pretrained(
                name,
                dtype=dtype if device.type == "cuda" else torch.float32,
                trust_remote_code=False,
                output_loading_info=True,
            )
        except Exception as error:
            raise InputError(f"the weights of the reward model {name!r} cannot be loaded: {summarize(error)}") from None
        if report["missing_keys"]:
            raise InputError(f"the reward model {name!r} lacks weights, such as {min(report['missing_keys'])}")
        self._config = self._model.config.get_text_config()
        self._pad_id = self._config.pad_token_id

    def _encode(self, conversation: Conversation) -> dict[str, list[int]]:
        if self._tokenizer.chat_template:
            return dict(self._tokenizer.apply_chat_template(conversation))
        question = "\n\n".join(message["content"] for message in conversation[:-1])  # an encoder takes a pair of texts
        return dict(self._tokenizer(question, conversation[-1]["content"]))

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        tensors = [*self._model.parameters(), *self._model.buffers()]
        on_host = [tensor.data for tensor in tensors]  # kept, since the workers of a node may share their file's pages
        for tensor in tensors:
            tensor.data = tensor.data.to(self._device)
        try:
            yield
        finally:
            for tensor, data in zip(tensors, on_host, strict=True):
                tensor.data = data
            torch.cuda.empty_cache()

    @torch.no_grad()
    def score(self, conversations: list[Conversation]) -> list[float | str]:
        """Returns each conversation's score, or why it has none."""
        encoded = [self._encode(conversation) for conversation in conversations]
        lengths = [len(one["input_ids"]) for one in encoded]
        limit = getattr(self._config, "max_position_embeddings", None) or max(lengths, default=0)
        scores: list[float | str] = [f"it has {length} tokens, and the model takes {limit}" for length in lengths]
        longest_first = sorted((i for i in range(len(lengths)) if lengths[i] <= limit), key=lambda i: -lengths[i])
        with self._on_device():
            while longest_first:
                size = max(1, self._max_batch_tokens // lengths[longest_first[0]])
                batch = longest_first[:size]
                del longest_first[:size]
                for index, score in zip(batch, self._score_batch([encoded[i] for i in batch]), strict=True):
                    scores[index] = score
        return scores

    def _score_batch(self, encoded: list[dict[str, list[int]]]) -> list[float]:
        # The model reads its last token that is not padding. If it names none, any id that ends no sequence serves.
        endings = {one["input_ids"][-1] for one in encoded}
        self._config.pad_token_id = (
            min(set(range(len(endings) + 1)) - endings) if self._pad_id is None else self._pad_id
        )
        inputs = {}
        for name in encoded[0]:
            rows = [torch.tensor(one[name]) for one in encoded]
            padding = self._config.pad_token_id if name == "input_ids" else 0
            inputs[name] = torch.nn.utils.rnn.pad_sequence(rows, True, padding).to(self._device)
        return self._model(**inputs).logits[:, 0].float().tolist()
