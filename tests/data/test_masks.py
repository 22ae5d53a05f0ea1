"""Whatever the template, each scored turn sees the context that it would see at inference."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_rl_lite.data.chat.encoder import ChatEncoder
from nemo_rl_lite.data.chat.tokenizer import with_template
from nemo_rl_lite.data.conversations import ConversationBuilder
from nemo_rl_lite.data.formats import Shape
from nemo_rl_lite.data.readers.rows import Row
from nemo_rl_lite.data.records import Recipe, Recorder, from_record
from tests.support.tiny import CHATML, tiny_tokenizer

FORGETFUL = CHATML.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")
NO_MARKERS = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
TEMPLATES = {"chatml": (CHATML, "{}<|im_end|>\n"), "rewrites earlier turns": (FORGETFUL, "{}<|im_end|>\n")}
TEMPLATES |= {"no markers": (NO_MARKERS, "{}\n<|im_end|>"), "none": (None, " {}<|im_end|>")}
SAID = st.lists(st.sampled_from(["Hello", " there", "\n", "é", "12"]), min_size=1, max_size=4).map("".join)
REPLY = st.tuples(st.sampled_from(["", "<think>hm</think>"]), SAID).map("".join)
CONVERSATIONS = st.lists(st.tuples(SAID, REPLY), min_size=1, max_size=4).map(
    lambda pairs: [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
)
seeded = settings(derandomize=True, max_examples=40, deadline=None, database=None)


def encoded(tokenizer, messages, limit=999):
    recorder = Recorder(Recipe(ConversationBuilder(), limit, on_long_row="truncate"), ChatEncoder(tokenizer, {}))
    records, _ = recorder.record(Row("here", {"messages": messages}), Shape("conversations", {"messages": "messages"}))
    return from_record(records[0]) if records else None


def scored_turns(group):
    for ids, mask in zip(group.continuations, group.masks, strict=True):
        for scored, run in itertools.groupby(range(len(ids)), mask.__getitem__):
            if scored and (run := list(run)):
                yield group.prompt + ids[: run[0]], ids[run[0] : run[-1] + 1]


@pytest.mark.parametrize("metaspace", [False, True], ids=["bytes", "metaspace"])
@pytest.mark.parametrize("name", TEMPLATES)
@seeded
@given(CONVERSATIONS)
def test_each_reply_is_scored_whole_after_the_prompt_of_inference(name, metaspace, messages):
    template, closing = TEMPLATES[name]
    tokenizer = with_template(tiny_tokenizer(template, metaspace), None)
    messages = [m | {"content": m["content"].replace("é", "e")} for m in messages] if metaspace else messages
    for (context, reply), n in zip(scored_turns(encoded(tokenizer, messages)), range(1, len(messages), 2), strict=True):
        assert context == tokenizer.apply_chat_template(messages[:n], add_generation_prompt=True).input_ids
        assert tokenizer.decode(context + reply) == tokenizer.decode(context) + closing.format(messages[n]["content"])


@pytest.mark.parametrize(("template", "sequences"), [(CHATML, 1), (FORGETFUL, 2)])
def test_turns_share_a_sequence_unless_the_template_rewrites_them(template, sequences):
    messages = [{"role": role, "content": "hm</think>a"} for role in ("user", "assistant") * 2]
    assert len(encoded(tiny_tokenizer(template), messages).continuations) == sequences


@pytest.mark.parametrize("template", [CHATML, FORGETFUL])
@seeded
@given(CONVERSATIONS, st.integers(1, 70))
def test_truncating_keeps_exactly_the_scored_tokens_within_the_limit(template, messages, limit):
    whole, cut = (encoded(tiny_tokenizer(template), messages, most) for most in (999, limit))
    expected = [
        (context, reply[: limit - len(context)]) for context, reply in scored_turns(whole) if len(context) < limit
    ]
    assert (list(scored_turns(cut)) if cut else []) == expected
