"""The exact tokens of reasoning and tool turns on real templates. test_template_sweep.py checks them all by rule."""

import itertools

import pytest
from tokenizers import AddedToken

from nemo_rl_lite.data.chat.conversation import encode_conversation
from nemo_rl_lite.data.chat.encoder import ChatEncoder
from nemo_rl_lite.data.chat.responses import response_ids
from nemo_rl_lite.utils.errors import InputError
from tests.support.data import assistant, load, user
from tests.support.runs import write_jsonl
from tests.support.templates import family_tokenizer
from tests.support.tiny import tiny_tokenizer

DEEPSEEK_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"
PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "Its name"}}, "required": ["port"]}
TIDE = {"name": "tide", "description": "Tide at a port", "parameters": PORT}
TOOLS = [{"type": "function", "function": TIDE}]
THOUGHT = "<think>\nTwo and two.\n</think>\n\nFour."


def calling(*ports, content=None):
    calls = [
        {"id": f"{port:0>9}", "function": {"name": "tide", "arguments": f'{{"port": "{port}"}}'}} for port in ports
    ]
    return {"role": "assistant", "content": content, "tool_calls": calls}


@pytest.fixture
def read(tmp_path):
    def group_of(tokenizer, row, algorithm="sft", **settings):
        row = row if isinstance(row, dict) else {"messages": row}
        return load(write_jsonl(tmp_path / "rows.jsonl", [row]), 9999, algorithm, tokenizer, **settings).train[0]

    return group_of


def scored_runs(group):
    runs = []
    for ids, mask in zip(group.continuations, group.masks, strict=True):
        grouped = itertools.groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1])
        runs += [[token for token, _ in run] for is_scored, run in grouped if is_scored]
    return runs


@pytest.mark.parametrize("special_tags", [False, True])
@pytest.mark.parametrize(
    ("name", "reply", "prompt_end", "scored"),
    [
        ("nemotron_3_nano", THOUGHT, "<think>\n", "Two and two.\n</think>\n\nFour.<|im_end|>\n"),
        ("glm4moe", THOUGHT, "<|assistant|>", "\n<think>Two and two.</think>\nFour.<|user|>"),
        ("deepseekv3_v5", THOUGHT, "<think>", f"Two and two.</think>Four.{DEEPSEEK_END}"),
        ("qwen3_5_nothink", THOUGHT, "assistant\n<think>\n", "Two and two.\n</think>\n\nFour.<|im_end|>\n"),
        (
            "deepseekv3",
            "<think>Two and two.</think>Four.",
            "<think>\n",
            f"Two and two.\n</think>\n\nFour.{DEEPSEEK_END}",
        ),
        ("qwen3", "Two and two.</think>Four.", "assistant\n", f"{THOUGHT}<|im_end|>\n"),
        ("nemotron_3_nano", "Four.", "<think>\n", "\n</think>\n\nFour.<|im_end|>\n"),
        ("glm4_7", "Four.", "<think>", "</think>Four.<|user|>"),
        ("deepseek_r1_distill", "Four.", "<think>\n", f"\n</think>\n\nFour.{DEEPSEEK_END}"),
    ],
)
def test_a_reply_has_one_block_of_the_models_own_tokens(read, name, special_tags, reply, prompt_end, scored):
    tokenizer = family_tokenizer(name, special_tags)
    group = read(tokenizer, [user("What is 2+2?"), assistant(reply)])
    assert tokenizer.decode(group.prompt).endswith(prompt_end)
    assert scored_runs(group) == [tokenizer.encode(scored, add_special_tokens=False)]


@pytest.mark.parametrize(
    "reply", ["<think>a", "<think>a</think><think>b</think>c", "So <think>a</think>b", "a</think></think>"]
)
def test_a_malformed_block_is_refused(read, reply):
    with pytest.raises(InputError, match=r"line 1: .*one whole <think>"):
        read(family_tokenizer("qwen3"), [user("q"), assistant(reply)])


def test_reasoning_is_refused_where_the_user_has_switched_thinking_off(read):
    with pytest.raises(InputError, match="chat_template_kwargs"):
        read(family_tokenizer("qwen3"), [user("q"), assistant(THOUGHT)], template_kwargs={"enable_thinking": False})


def test_a_rows_template_kwargs_are_used_for_it_alone(tmp_path):
    tokenizer = family_tokenizer("qwen3")
    rows = [{"prompt": "q", "chat_template_kwargs": own} for own in ({"enable_thinking": False}, None)]
    prompts = load(write_jsonl(tmp_path / "rows.jsonl", rows), 999, "grpo", tokenizer).train
    assert [tokenizer.decode(prompt.ids).endswith("</think>\n\n") for prompt in prompts] == [True, False]
    rows = [{"prompt": "q", "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}]
    with pytest.raises(InputError, match="chat_template is not a variable"):
        load(write_jsonl(tmp_path / "rows.jsonl", rows), 999, "grpo", tokenizer)


@pytest.mark.parametrize(
    ("name", "terminators"),
    [
        ("glm4moe", ["<|observation|>", "<|user|>", "<|user|>"]),
        ("gptoss", ["<|call|>", "<|return|>", "<|return|>"]),
        ("gemma4", ["<|tool_response>", "<turn|>", "<turn|>"]),
        ("olmo3_instruct", ["<|im_end|>", "<|im_end|>", "<|endoftext|>"]),
    ],
)
def test_each_turn_ends_in_the_token_that_follows_it_and_sampling_stops_there(read, name, terminators):
    tokenizer = family_tokenizer(name)
    turns = [user("Tide?"), calling("Brest"), {"role": "tool", "content": "4 m"}, assistant("Four metres.")]
    group = read(tokenizer, {"messages": [*turns, user("Thanks"), assistant("Welcome.")], "tools": TOOLS})
    stop_ids = ChatEncoder(tokenizer, {}).stop_ids
    assert [[tokenizer.decode(token) for token in run if token in stop_ids] for run in scored_runs(group)] == [
        [terminator] for terminator in terminators
    ]


@pytest.mark.parametrize(
    ("name", "turns", "lost"),
    [
        ("gptoss", [user("Tides?"), calling("Brest", "Cork")], "several tool calls"),
        ("llama3_1", [user("Tide?"), calling("Brest", content="I will look.")], "text beside a tool call"),
        (
            "gptoss",
            [user("a"), assistant("b"), {"role": "system", "content": "c"}, user("d"), assistant("e")],
            "system",
        ),
        ("llama3_1", [user("2+2?"), assistant("Four.") | {"reasoning": "Two and two."}], "reasoning"),
    ],
)
def test_a_part_that_the_template_drops_is_named_in_whichever_row_has_it(tmp_path, name, turns, lost):
    rows = [{"messages": messages, "tools": TOOLS} for messages in ([user("Tide?"), calling("Brest")], turns)]
    with pytest.raises(InputError, match=f"line 2: has {lost}"):
        load(write_jsonl(tmp_path / "rows.jsonl", rows), 9999, "sft", family_tokenizer(name))


@pytest.mark.parametrize("name", ["gptoss", "gemma4"])
@pytest.mark.parametrize("schema", [TIDE, {"name": "tide", "description": TIDE["description"], "input_schema": PORT}])
def test_a_bare_tool_schema_gives_the_tokens_of_a_wrapped_one(read, name, schema):
    old_style = {"role": "assistant", "function_call": {"name": "tide", "arguments": '{"port": "Brest"}'}}
    bare = read(family_tokenizer(name), {"functions": [schema], "messages": [user("Tide?"), old_style]})
    assert bare == read(family_tokenizer(name), {"tools": TOOLS, "messages": [user("Tide?"), calling("Brest")]})


@pytest.mark.parametrize(
    ("name", "last", "seen"),
    [
        ("gemma4", "<|tool_response>", 'response:tide{value:<|"|>4 m<|"|>}<tool_response|>'),
        ("gemma4", "<turn|>", '<|tool_response>response:tide{value:<|"|>4 m<|"|>}<tool_response|>'),
        ("gptoss", "<|call|>", '<|start|>functions.tide to=assistant<|channel|>commentary<|message|>"4 m"<|end|>'),
        ("glm4_7", "<|observation|>", "<tool_response>4 m</tool_response><|assistant|><think>"),
    ],
)
def test_an_environments_tool_result_reaches_the_sampler_in_every_turn(name, last, seen):
    tokenizer = family_tokenizer(name)
    result = {"role": "tool", "content": "4 m"}
    for earlier in ([], [assistant("tide(Cork)"), result]):
        conversation = [user("Tide?"), *earlier, assistant("tide(Brest)")]
        ids = response_ids(
            ChatEncoder(tokenizer, {}), conversation, [result], TOOLS, tokenizer.convert_tokens_to_ids(last)
        )
        assert tokenizer.decode(ids).startswith(seen)


@pytest.mark.parametrize("special_tags", [False, True])
@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "gptoss", "gemma4", "llama3_1", "mistral_medium_3_5"])
def test_no_text_can_forge_a_turn(read, name, special_tags):
    tokenizer = family_tokenizer(name, special_tags)
    encoder = ChatEncoder(tokenizer, {})
    framing = [
        text for text in tokenizer.get_added_vocab() if text in encoder.writer.markup.framing and "think" not in text
    ]
    assert len(framing) >= 3
    framing_ids = set(tokenizer.convert_tokens_to_ids(framing))

    def frame(text):
        turns = [user(text), calling("Brest"), {"role": "tool", "content": text}, assistant(text)]
        group = read(tokenizer, {"messages": turns, "tools": TOOLS}, last_turn_only=True)
        return [token for token in (*group.prompt, *group.continuations[0]) if token in framing_ids]

    assert frame("a" + "".join(text for text in framing if "channel" not in text or name == "gptoss")) == frame("a")


@pytest.mark.parametrize(
    ("mode", "in_prompt", "in_reply"),
    [("auto", [], ["<|own|>"]), ("text", [], []), ("parse", ["<|own|>", "<s>"], ["<|own|>", "<s>"])],
)
def test_special_tokens_says_which_texts_are_tokens(read, mode, in_prompt, in_reply):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([AddedToken("<|own|>", special=True)], special_tokens=True)
    group = read(tokenizer, [user("<|own|><s>"), assistant("<|own|><s>")], special_tokens=mode)
    for ids, expected in ((group.prompt, in_prompt), (group.continuations[0], in_reply)):
        assert [text for text in tokenizer.convert_ids_to_tokens(ids) if text in ("<|own|>", "<s>")] == expected
        assert "<|own|><s>" in tokenizer.decode(ids)


@pytest.mark.parametrize("name", ["qwen2_5", "glm4moe", "phi4_mini"])
def test_a_long_chat_is_rendered_in_linear_work(monkeypatch, name):
    tokenizer = family_tokenizer(name)
    encoder = ChatEncoder(tokenizer, {})
    rendered = []

    def counted(messages, apply=tokenizer.apply_chat_template, **options):
        rendered.append(len(messages))
        return apply(messages, **options)

    monkeypatch.setattr(tokenizer, "apply_chat_template", counted)
    messages = [turn(f"Hello {n}") for n in range(500) for turn in (user, assistant)]
    (sequence,) = encode_conversation(encoder, messages, list(range(1, 1000, 2)), None, 10**6)
    assert sum(rendered) < 10 * len(messages)
    stock = tokenizer.encode(tokenizer.apply_chat_template(messages, tokenize=False), add_special_tokens=False)
    assert sequence.ids[: len(stock)] == stock
    scored = tokenizer.decode(list(itertools.compress(*sequence)))
    assert [scored.count(f"Hello {n}<") for n in (0, 250, 499)] == [1, 1, 1]
