"""Short ways to write rows and to read them through our own reader."""

from nemo_rl_lite.algorithms.kto.data import LabelledBuilder
from nemo_rl_lite.config.data import DataConfig
from nemo_rl_lite.data.chat.encoder import ChatEncoder
from nemo_rl_lite.data.conversations import ConversationBuilder
from nemo_rl_lite.data.dataset import load_dataset
from nemo_rl_lite.data.pairs import PairBuilder
from nemo_rl_lite.data.records import Recipe
from nemo_rl_lite.rollout.prompts import PromptBuilder
from tests.support.tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer()


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def load(
    path,
    max_length=200,
    algorithm="dpo",
    tokenizer=TOKENIZER,
    last_turn_only=False,
    scored_turns="auto",
    template_kwargs=(),
    **settings,
):
    config = DataConfig(**{"train": {"data_path": path and (path if isinstance(path, list) else str(path))}} | settings)
    builders = {
        "dpo": PairBuilder(),
        "sft": ConversationBuilder("last" if last_turn_only else scored_turns),
        "kto": LabelledBuilder(),
        "grpo": PromptBuilder("grpo", needs_answers=False),
    }
    return load_dataset(
        config,
        Recipe(builders[algorithm], max_length),
        ChatEncoder(tokenizer, dict(template_kwargs), config.special_tokens),
        seed=0,
    )


def texts(group, tokenizer=TOKENIZER):
    return [tokenizer.decode(ids) for ids in (group.prompt, *group.continuations)]


def chatml(*turns):
    return "".join(f"<|im_start|>{role}\n{content}<|im_end|>\n" for role, content in turns) + "<|im_start|>assistant\n"
