"""Every text template of the installed TRL, on each kind of conversation, for SFT, DPO and GRPO.

The oracle uses none of our chat code: stock `apply_chat_template`, and the assistant masks of TRL's training templates.
A case is right, or it is refused and the stock template cannot write it either.
"""

import copy
import functools
import itertools
import json
import re
from collections import Counter
from pathlib import Path

import pytest

from nemo_rl_lite.data.chat.encoder import ChatEncoder
from nemo_rl_lite.data.chat.responses import response_ids
from nemo_rl_lite.data.conversations import ConversationBuilder
from nemo_rl_lite.data.formats import detect_shape
from nemo_rl_lite.data.pairs import PairBuilder
from nemo_rl_lite.data.readers.rows import BadExample, Row
from nemo_rl_lite.data.records import Recipe, Recorder, from_record
from nemo_rl_lite.rollout.prompts import PromptBuilder
from nemo_rl_lite.utils.errors import InputError
from tests.support.data import assistant, user
from tests.support.templates import FOLDER, NAMES, family_tokenizer, source_of

WORD = re.compile(r"(?:QUESTION|ANSWER|THOUGHT|SYSTEM|ARGUMENT|RESULT|PURPOSE)\d")
TAGS = [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>", "<channel|>")]
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "Its name"}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "PURPOSE1", "parameters": PARAMETERS}}]


def calling(*numbers, content=""):
    calls = [
        {"id": f"abcdefgh{n}", "type": "function", "function": {"name": "tide", "arguments": {"port": f"ARGUMENT{n}"}}}
        for n in numbers
    ]
    return assistant(content) | {"tool_calls": calls}


def system(content):
    return {"role": "system", "content": content}


Q1, Q2, A1, A2 = user("QUESTION1"), user("QUESTION2"), assistant("ANSWER1"), assistant("ANSWER2")
RESULT = {"role": "tool", "content": "RESULT1"}
TOOL_CHAT = [Q1, calling(1), RESULT, A1, Q2, A2]
CASES = {
    "single turn": ([Q1, A1], None),
    "system": ([system("SYSTEM1"), Q1, A1], None),
    "system and developer": ([system("SYSTEM1"), {"role": "developer", "content": "SYSTEM2"}, Q1, A1], None),
    "several turns": ([Q1, A1, Q2, A2], None),
    "reasoning in the text": ([Q1, assistant("<think>\nTHOUGHT1\n</think>\n\nANSWER1")], None),
    "reasoning in the text, unspaced": ([Q1, assistant("<think>THOUGHT1</think>ANSWER1")], None),
    "reasoning in a field": ([Q1, A1 | {"reasoning": "THOUGHT1"}], None),
    "reasoning in two turns": ([Q1, A1 | {"reasoning_content": "THOUGHT1"}, Q2, A2 | {"thinking": "THOUGHT2"}], None),
    "tool chat": (TOOL_CHAT, TOOLS),
    "tool chat without schemas": (TOOL_CHAT, None),
    "two calls": ([Q1, calling(1, 2)], TOOLS),
    "text beside a call": ([Q1, calling(1, content="ANSWER1")], TOOLS),
}
BUILDERS = {"sft": ConversationBuilder(), "dpo": PairBuilder(), "grpo": PromptBuilder("grpo", needs_answers=False)}


def words(value):
    return WORD.findall(value if isinstance(value, str) else json.dumps(value))


def spellings(messages):
    """The ways in which a caller could hand these messages to a template, the plainest first."""
    fields = (None, "reasoning_content", "thinking", "reasoning")
    seen = []
    for field, joined, linked, as_text, null in itertools.product(fields, *[(False, True)] * 4):
        own = copy.deepcopy(messages)
        for message in own:
            message["role"] = message["role"].replace("developer", "system")
            for name in message.keys() & set(fields[1:]) if field else ():
                message[field] = message.pop(name)
            for call in message.get("tool_calls", ()) if as_text else ():
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
            if null and "tool_calls" in message and not message["content"]:
                message["content"] = None
            if linked and message["role"] == "tool":
                message |= {"name": "tide", "tool_call_id": "abcdefgh1"}
        if joined and [message["role"] for message in own[:2]] == ["system"] * 2:
            own[:2] = [system(f"{own[0]['content']}\n\n{own[1]['content']}")]
        if own not in seen:
            seen.append(own)
            yield own


class Oracle:
    def __init__(self, name, special_tags):
        self.tokenizer = family_tokenizer(name, special_tags)
        self.tags = next((pair for pair in TAGS if any(tag in source_of(name) for tag in pair)), None)
        training = FOLDER / f"{name}_training.jinja"
        self.training = training.read_text() if training.exists() else None

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def render(self, messages, tools, **options):
        try:
            return self.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **options)
        except Exception:
            return ""

    def prompts(self, context, tools, **options):
        """The renderings of a context that lose nothing but earlier reasoning."""
        needed = {word for word in words([context, tools]) if not word.startswith("THOUGHT")}
        texts = [self.render(own, tools, add_generation_prompt=True, **options) for own in spellings(context)]
        return [text for text in texts if needed <= set(words(text))]

    def is_well_formed(self, prompt, reply):
        if self.tags is None:
            return True
        after_context = WORD.split(prompt)[-1] + reply
        found = re.findall("|".join(map(re.escape, self.tags)), after_context)
        return found in ([], list(self.tags), [self.tags[1]] * prompt.rstrip().endswith(self.tags[1]))

    def own_replies(self, prompt, context, reply, tools, **options):
        """The stock renderings of a reply that continue the prompt, lose nothing and are well formed."""
        wholes = [self.render(own, tools, **options) for own in spellings([*context, reply])]
        texts = [whole[len(prompt) :] for whole in wholes if whole.startswith(prompt)]
        return [text for text in texts if set(words(reply)) <= set(words(text)) and self.is_well_formed(prompt, text)]

    def can_write(self, context, reply, tools):
        if not self.prompts(context, tools):
            return False
        if reply is None:
            return True
        needed = {word for word in words(reply) if not (self.tags and word.startswith("THOUGHT"))}
        return any(needed <= set(words(self.render(own, tools))) for own in spellings([*context, reply]))

    def trls_control_tokens(self, messages, tools):
        """The added tokens that TRL's training template marks as the assistant's, if it can write the conversation."""
        options = {"chat_template": self.training, "return_assistant_tokens_mask": True, "return_dict": True}
        for own in spellings(messages) if self.training else ():
            if set(words(messages)) <= set(words(self.render(own, tools, chat_template=self.training))):
                marked = self.tokenizer.apply_chat_template(own, tools=tools, **options)
                scored = itertools.compress(marked["input_ids"], marked["assistant_masks"])
                return set(scored) & self.tokenizer.added_tokens_decoder.keys()
        return None


def check_turn(oracle, encoder, context, reply, tools, prompt_ids, reply_ids, may_think=False):
    tokenizer = oracle.tokenizer
    prompt, text = tokenizer.decode(prompt_ids), tokenizer.decode(reply_ids)
    switches = [{}]
    if may_think:
        switches += [{"enable_thinking": True}, {"thinking": True}]
    options = next((own for own in switches if prompt in oracle.prompts(context, tools, **own)), None)
    assert options is not None, f"the prompt is not the one of inference: {prompt!r}"
    assert prompt_ids == oracle.ids(prompt)

    assert sorted(words(text)) == sorted(words(reply)), text
    assert oracle.is_well_formed(prompt, text), text
    assert reply_ids in (oracle.ids(text), oracle.ids(prompt + text)[len(prompt_ids) :]), "a token was spelt out"
    stop = next(index for index, token in enumerate(reply_ids) if token in encoder.stop_ids)
    assert not re.sub(r"<\|\w+\|>", "", tokenizer.decode(reply_ids[stop + 1 :])).strip(), "sampling would stop early"

    body = tokenizer.decode(reply_ids[:stop])
    own = oracle.own_replies(prompt, context, reply, tools, **options)
    assert not own or any(stock.startswith(body) for stock in own), (text, own)


def scored_spans(group):
    """Each scored run of tokens, with all that comes before it."""
    for index, ids in enumerate(group.continuations):
        mask = group.masks[index] if group.masks else [True] * len(ids)
        for is_scored, run in itertools.groupby(range(len(ids)), mask.__getitem__):
            places = list(run)
            if is_scored:
                yield [*group.prompt, *ids[: places[0]]], ids[places[0] : places[-1] + 1]


def check_case(oracle, encoder, algorithm, messages, tools):
    """Returns "right" or "refused"."""
    *context, last = messages
    turns = [(context, last), (context, assistant("ANSWER9"))] if algorithm == "dpo" else [(context, None)]
    row = {"prompt": context, "chosen": [last], "rejected": "ANSWER9"} if algorithm == "dpo" else {"messages": messages}
    if algorithm == "sft":
        turns = [(messages[:n], message) for n, message in enumerate(messages) if message["role"] == "assistant"]
    builder = BUILDERS[algorithm]
    row["tools"] = tools
    shape = detect_shape([row], {}, builder.needs_pairs, builder.extra_fields)
    try:
        (record,), _ = Recorder(Recipe(builder, 9999), encoder).record(Row("here", row), shape)
    except InputError as error:
        refusal = str(error)
    else:
        refusal = None
    if refusal:
        assert "chat template" in refusal
        assert not all(oracle.can_write(before, reply, tools) for before, reply in turns), refusal
        return "refused"

    example = from_record(record)
    if algorithm == "grpo":
        assert example.ids in map(oracle.ids, oracle.prompts(context, tools))
        return "right"
    spans = list(scored_spans(example))
    for (before, reply), (prompt_ids, reply_ids) in zip(turns, spans, strict=True):
        may_think = "THOUGHT" in json.dumps(last if algorithm == "dpo" else reply)  # a pair shares its prompt
        check_turn(oracle, encoder, before, reply, tools, prompt_ids, reply_ids, may_think)
    if algorithm == "sft":
        terminators = {next(token for token in ids if token in encoder.stop_ids) for _, ids in spans}
        for own in spellings(messages):
            terminators -= set(oracle.ids(oracle.render(own, tools))[-2:])  # the stock template's own last word
        theirs = oracle.trls_control_tokens(messages, tools)
        assert theirs is None or terminators <= theirs, oracle.tokenizer.decode(list(terminators - theirs))
    return "right"


def check_tool_result(oracle, encoder):
    """After a sampled call, the sampler sees what the stock template writes after one."""
    call = calling(1)
    conversation = [Q1, assistant("tide(ARGUMENT1)")]
    stock = oracle.prompts([Q1, call, RESULT], None) or oracle.prompts([*conversation, RESULT], None)
    try:
        ids = response_ids(encoder, conversation, [RESULT | {"name": "tide"}], None, last_token=5)
    except BadExample:
        assert not stock
        return "refused"
    text = oracle.tokenizer.decode(ids)
    named = [oracle.render(own, None, add_generation_prompt=True) for own in spellings([Q1, call, RESULT])]
    assert words(text) == ["RESULT1"]
    assert any(prompt.endswith(text) for prompt in (*named, *stock)), text
    assert ids == oracle.ids(text)
    return "right"


@functools.cache
def sweep(name, special_tags):
    oracle = Oracle(name, special_tags)
    encoder = ChatEncoder(oracle.tokenizer, {})
    outcomes = {("grpo", "an environment's tool result"): check_tool_result(oracle, encoder)}
    for algorithm, (case, (messages, tools)) in itertools.product(BUILDERS, CASES.items()):
        try:
            outcomes[algorithm, case] = check_case(oracle, encoder, algorithm, messages, tools)
        except AssertionError as error:
            error.add_note(f"in {algorithm}: {case}")
            raise
    return outcomes


@pytest.mark.long
def test_every_case_is_right_or_cannot_be_written_and_the_manual_has_the_counts():
    counts, failures = Counter(), {}
    for index, name in enumerate(NAMES):
        try:
            outcomes = sweep(name, special_tags=True)
            assert index % 4 or sweep(name, special_tags=False) == outcomes
        except AssertionError as error:
            failures[name] = f"{str(error)[:230]!r} {getattr(error, '__notes__', '')}"
            continue
        assert {outcomes[algorithm, "several turns"] for algorithm in BUILDERS} == {"right"}, name
        counts.update(outcomes.values())
    assert not failures, "\n".join(f"{name}: {text}" for name, text in failures.items())
    manual = " ".join((Path(__file__).parents[2] / "docs/templates.md").read_text().split())
    assert f"{len(NAMES)} templates" in manual
    assert f"{counts['right']:,} are right and {counts['refused']:,} are refused" in manual


@pytest.mark.parametrize("fault", ["an open block", "the wrong terminator", "a spelt tag", "a lost call"])
def test_the_oracle_sees_a_fault(fault):
    oracle = Oracle("glm4_7", special_tags=True)
    encoder = ChatEncoder(oracle.tokenizer, {})
    prompt_ids, (reply_ids,) = encoder.encode([Q1], [calling(1, 2)], TOOLS)
    check_turn(oracle, encoder, [Q1], calling(1, 2), TOOLS, prompt_ids, reply_ids)
    faulty = {
        "an open block": reply_ids[1:],
        "the wrong terminator": [*reply_ids[:3], encoder.stop_ids[0], *reply_ids[3:]],
        "a spelt tag": oracle.ids("</th") + oracle.ids("ink>") + reply_ids[1:],
        "a lost call": encoder.encode([Q1], [calling(1)], TOOLS)[1][0],
    }
    with pytest.raises(AssertionError):
        check_turn(oracle, encoder, [Q1], calling(1, 2), TOOLS, prompt_ids, faulty[fault])
