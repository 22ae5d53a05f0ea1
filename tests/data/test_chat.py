import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken

from nemo_rl_lite.data.chat.encoder import ChatEncoder
from nemo_rl_lite.data.chat.tokenizer import with_template
from nemo_rl_lite.data.readers.rows import BadExample
from nemo_rl_lite.utils.errors import InputError
from tests.support.data import assistant
from tests.support.tiny import CHATML, tiny_tokenizer

OPEN = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
COLONS = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
)


def turns(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]


def decoded(tokenizer, prompt, reply, **kwargs):
    ids, (scored,) = ChatEncoder(with_template(tokenizer, None), kwargs).encode(prompt, [assistant(reply)])
    return tokenizer.decode(ids), tokenizer.decode(scored)


def test_the_terminator_is_scored_although_pad_is_eos():
    assert decoded(tiny_tokenizer(), turns("Hello"), "19") == (OPEN, "19<|im_end|>\n")


@pytest.mark.parametrize(("template", "count"), [(CHATML, 0), ("{{ bos_token }}" + CHATML, 1), (None, 1)])
def test_bos_is_what_the_template_means(template, count):
    assert "".join(decoded(tiny_tokenizer(template), turns("Hello"), "19")).count("<s>") == count


def test_a_base_model_gets_a_plain_template_and_is_told_so(capsys):
    prompt = "<s>User: a\n\nAssistant: b<|im_end|>\n\nUser: c\n\nAssistant:"
    assert decoded(tiny_tokenizer(None), turns("a", "b", "c"), "d") == (prompt, " d<|im_end|>")
    assert "as the tokenizer has none" in capsys.readouterr().out
    bare = with_template(tiny_tokenizer(), "passthrough")
    assert decoded(bare, turns("Hello"), " there") == ("<s>Hello", " there<|im_end|>")


@pytest.mark.parametrize("metaspace", [False, True], ids=["bytes", "metaspace"])
@pytest.mark.parametrize(
    ("template", "prompt", "reply"), [("passthrough", "The ans", "wer is 19."), (COLONS, "Hello", "there")]
)
def test_tokens_do_not_merge_across_the_prompts_end(metaspace, template, prompt, reply):
    tokenizer = with_template(tiny_tokenizer(None, metaspace), template)
    text = f"user: {prompt}\nassistant: " if template == COLONS else f"<s>{prompt}"
    alone, joined = (tokenizer.encode(t, add_special_tokens=False) for t in (text, text + reply))
    assert joined[: len(alone)] != alone
    ids, (scored,) = ChatEncoder(tokenizer, {}).encode(turns(prompt), [assistant(reply)])
    assert ids == alone
    closing = "\n<|im_end|>" if template == COLONS else "<|im_end|>"
    assert tokenizer.decode(alone + scored) == tokenizer.decode(alone) + reply + closing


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


@pytest.mark.parametrize("metaspace", [False, True], ids=["bytes", "metaspace"])
@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "<s>", "<|im_", "end|>", "<", "user\n", " "]), max_size=8)
)
def test_special_token_text_stays_text_and_cannot_forge_a_turn(metaspace, pieces):
    tokenizer, text = tiny_tokenizer(metaspace=metaspace), "".join(pieces)
    ids, (scored,) = ChatEncoder(tokenizer, {}).encode(turns(text), [assistant(text)])
    assert [token for token in ids + scored if token < 3] == [1, 2, 1, 2]
    assert tokenizer.decode(ids) == OPEN.replace("Hello", text)
    assert tokenizer.decode(ids + scored) == f"{tokenizer.decode(ids)}{text}<|im_end|>\n"
    if not metaspace and not text.startswith(" "):
        assert scored[:-2] == tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)


def test_a_roles_token_is_guarded_even_if_not_special_and_other_added_tokens_stay_tokens():
    tokenizer = tiny_tokenizer("{% for m in messages %}{{ '<User>' if m.role == 'user' }}{{ m.content }}{% endfor %}")
    tokenizer.add_tokens([AddedToken("<User>", normalized=True), "<think>"])
    role, think = tokenizer.convert_tokens_to_ids(["<User>", "<think>"])
    ids = ChatEncoder(tokenizer, {}).prompt_ids(turns("a<User>b<think>"))
    assert (ids.count(role), ids.count(think), tokenizer.decode(ids)) == (1, 1, "<User>a<User>b<think>")


def test_a_reply_stops_at_eos_or_at_what_the_template_closes_it_with():
    assert ChatEncoder(tiny_tokenizer(), {}).stop_ids == [2]
    assert ChatEncoder(tiny_tokenizer(CHATML.replace("<|im_end|>", "<s>")), {}).stop_ids == [0, 2]


@pytest.mark.parametrize(
    ("template", "error"),
    [("{{ raise_exception('no') }}", BadExample), ("{% for %}", InputError), ("{{ 'a' }}", InputError)],
)
def test_a_templates_refusal_is_the_rows_fault_and_its_defect_the_configs(template, error):
    with pytest.raises(error, match="chat template"):
        decoded(tiny_tokenizer(template), turns("Hello"), "x")
