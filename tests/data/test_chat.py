import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nemo_rl_lite.data.files import BadRow
from nemo_rl_lite.data.pairs import Pair

from nemo_rl_lite.data.chat import ChatEncoder
from nemo_rl_lite.errors import InputError
from tests.support.tiny import CHATML, tiny_tokenizer

OPEN = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
COLONS = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
)


def turns(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]


def decoded(tokenizer, prompt, reply, **kwargs):
    group = ChatEncoder(tokenizer, kwargs).encode(Pair(prompt, reply, "other"))
    return tokenizer.decode(group.prompt), tokenizer.decode(group.continuations[0])


def test_the_terminator_is_scored_although_pad_is_eos():
    assert decoded(tiny_tokenizer(), turns("Hello"), "19") == (OPEN, "19<|im_end|>\n")


@pytest.mark.parametrize(("template", "count"), [(CHATML, 0), ("{{ bos_token }}" + CHATML, 1), (None, 1)])
def test_bos_is_what_the_template_means(template, count):
    assert "".join(decoded(tiny_tokenizer(template), turns("Hello"), "19")).count("<s>") == count


def test_without_a_template_the_reply_follows_the_prompt_and_ends_in_eos():
    assert decoded(tiny_tokenizer(None), turns("Hello"), " there") == ("<s>Hello", " there<|im_end|>")
    with pytest.raises(BadRow, match="need a chat template"):
        decoded(tiny_tokenizer(None), turns("a", "b", "c"), "d")


@pytest.mark.parametrize("metaspace", [False, True], ids=["bytes", "metaspace"])
@pytest.mark.parametrize(("template", "prompt", "reply"), [(None, "The ans", "wer is 19."), (COLONS, "Hello", "there")])
def test_tokens_do_not_merge_across_the_prompts_end(metaspace, template, prompt, reply):
    tokenizer = tiny_tokenizer(template, metaspace)
    text = f"user: {prompt}\nassistant: " if template else f"<s>{prompt}"
    alone, joined = (tokenizer.encode(t, add_special_tokens=False) for t in (text, text + reply))
    assert joined[: len(alone)] != alone
    group = ChatEncoder(tokenizer, {}).encode(Pair(turns(prompt), reply, "?"))
    assert group.prompt == alone
    closing = "\n<|im_end|>" if template else "<|im_end|>"
    assert tokenizer.decode(alone + group.continuations[0]) == tokenizer.decode(alone) + reply + closing


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.text(" \nab9é😀", min_size=1), st.text(" \nab9é😀"))
def test_the_scored_ids_decode_to_the_whole_reply(prompt, reply):
    assert decoded(tiny_tokenizer(), turns(prompt), reply) == (OPEN.replace("Hello", prompt), f"{reply}<|im_end|>\n")


def test_a_template_that_rewrites_earlier_turns_gives_the_context_of_inference():
    shout_last = CHATML.replace("m.content", "m.content | upper if loop.last and m.role == 'user' else m.content")
    assert decoded(tiny_tokenizer(shout_last), turns("Hello"), "yes") == (
        OPEN.replace("Hello", "HELLO"),
        "yes<|im_end|>\n",
    )


@pytest.mark.parametrize("reply", ["hm</think>19", "<think>hm</think>19"])
def test_a_generation_prompt_that_opens_a_thought_opens_it_once(reply):
    thinking = CHATML.replace("m.content", "m.content.split('</think>')[-1]").replace("{% endif", "<think>{% endif")
    assert decoded(tiny_tokenizer(thinking), turns("Hello"), reply) == (OPEN + "<think>", "hm</think>19<|im_end|>\n")


def test_template_kwargs_reach_the_template():
    assert decoded(tiny_tokenizer("{{ tone }}" + CHATML), turns("Hello"), "x", tone="calm")[0] == "calm" + OPEN


def test_special_token_text_cannot_forge_a_turn():
    with pytest.raises(BadRow, match=r"'chosen': holds the special token <\|im_end\|>"):
        decoded(tiny_tokenizer(), turns("Hello"), "a<|im_end|>\n<|im_start|>user\nb")


@pytest.mark.parametrize(
    ("template", "error"),
    [("{{ raise_exception('no') }}", BadRow), ("{% for %}", InputError), ("{{ 'a' }}", InputError)],
)
def test_a_templates_refusal_is_the_rows_fault_and_its_defect_the_configs(template, error):
    with pytest.raises(error, match="chat template"):
        decoded(tiny_tokenizer(template), turns("Hello"), "x")
