"""Reading tool calls, in the form of each chat template of the installed TRL."""

import copy
import json

import pytest

import nemo_rl_lite as rl
from nemo_rl_lite.data.chat.encoder import ChatEncoder
from nemo_rl_lite.data.chat.parsing import ReplyParser
from nemo_rl_lite.data.chat.responses import response_ids
from tests.support.templates import NAMES, family_tokenizer, source_of
from tests.support.tiny import tiny_tokenizer

PROPERTIES = {"port": {"type": "string", "description": "d"}, "days": {"type": "integer", "description": "d"}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tides", "parameters": PARAMETERS}}]
QUESTION = [{"role": "user", "content": "When?"}]
CALLED = [
    {"name": "tide", "arguments": {"days": 3, "port": "St {Malo}, é"}},
    {"name": "tide", "arguments": {"days": 1, "port": "12"}},
]
UNREAD = ("deepseek", "inkling", "lfm2", "mistral_v2", "muse", "olmo3")  # they need a response template of their own
CALLING = [name for name in NAMES if "tool_calls" in source_of(name) and not name.startswith(UNREAD)]

OWN_CHAT = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}RUN({{ call.function | tojson }})END{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CALL = {"type": "function", "function": "{content}"}
OWN_RESPONSE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {"open": "RUN(", "close": ")END", "content": "json", "repeats": True, "transform": _CALL},
        "content": {"close": "<|im_end|>"},
    },
}


def written(encoder, reply):
    """Returns the prompt's ids and the reply's, as a model of this template would sample them."""
    prompt, (ids,) = encoder.encode(QUESTION, [{"role": "assistant", "content": ""} | reply], TOOLS)
    stop = next(index for index, token in enumerate(ids) if token in encoder.stop_ids)
    return prompt, ids[: stop + 1]


def read_back(parser, encoder, **reply):
    prompt, ids = written(encoder, reply)
    return parser.parse(prompt, encoder.reply_text(ids), ids[-1], TOOLS)


def as_calls(called):
    return [{"id": f"abcdefgh{n}", "type": "function", "function": one} for n, one in enumerate(called)]


@pytest.mark.parametrize("name", CALLING)
def test_what_a_template_writes_is_read_back_and_can_be_answered(name):
    encoder = ChatEncoder(family_tokenizer(name), {})
    parser = ReplyParser(encoder, None)
    assert parser.reads_calls
    assert read_back(parser, encoder, content="At noon.") == ("At noon.", "", [], None)
    one_at_a_time = name.startswith(("llama", "gptoss"))
    for called in [CALLED[:1]] if one_at_a_time else [CALLED[:1], CALLED]:
        parsed = read_back(parser, encoder, tool_calls=as_calls(called))
        assert ([call["function"] for call in parsed.calls], parsed.content, parsed.problem) == (called, "", None)

    _, ids = written(encoder, {"tool_calls": as_calls(CALLED[:1])})
    sampled = [*QUESTION, {"role": "assistant", "content": encoder.reply_text(ids)}]
    for result in ({"name": "tide", "content": "RESULT"}, {"content": "RESULT"}):  # a broken call has no name
        assert "RESULT" in encoder.decode(response_ids(encoder, sampled, [{"role": "tool"} | result], TOOLS, ids[-1]))


@pytest.mark.parametrize("name", ["deepseekv3", "gemma", "lfm2_2_5", "olmo3_instruct"])
def test_no_form_is_guessed_for_a_template_that_has_none_of_them(name):
    assert not ReplyParser(ChatEncoder(family_tokenizer(name), {}), None).reads_calls


def test_gpt_oss_is_read_as_it_samples_and_not_only_as_its_template_writes():
    encoder = ChatEncoder(family_tokenizer("gptoss"), {})
    text = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary to=functions.tide "
    text += f"<|constrain|>json<|message|>{json.dumps(CALLED[0]['arguments'])}"
    stop = encoder.tokenizer.convert_tokens_to_ids("<|call|>")
    parsed = ReplyParser(encoder, None).parse(encoder.prompt_ids(QUESTION, TOOLS), text, stop, TOOLS)
    assert parsed == ("", "Hm", [{"type": "function", "function": CALLED[0]}], None)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "glm4moe"])
def test_a_call_within_reasoning_is_not_made(name):
    encoder = ChatEncoder(family_tokenizer(name), {})
    thought = "Maybe <tool_call>tide</tool_call>"
    prompt = encoder.prompt_ids(QUESTION, TOOLS)
    text = f"{'' if encoder.opened_reasoning(prompt) else '<think>'}{thought}</think>\n\nNoon"
    assert ReplyParser(encoder, None).parse(prompt, text, encoder.stop_ids[0], TOOLS) == ("Noon", thought, [], None)


def test_another_form_is_read_by_the_users_response_template_or_the_tokenizers(tmp_path):
    encoder = ChatEncoder(tiny_tokenizer(OWN_CHAT), {})
    with pytest.raises(rl.InputError, match=r"policy\.tokenizer\.response_template"):
        ReplyParser(encoder, None).require_calls("grpo.tools")
    (tmp_path / "response.json").write_text(json.dumps(OWN_RESPONSE))
    from_file = ReplyParser(encoder, str(tmp_path / "response.json"))
    encoder.tokenizer.response_template = copy.deepcopy(OWN_RESPONSE)
    for parser in (from_file, ReplyParser(encoder, None)):
        parsed = read_back(parser, encoder, tool_calls=as_calls(CALLED))
        assert [call["function"] for call in parsed.calls] == CALLED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "is not JSON"),
        ("[]", "does not read back"),
        ("null", "does not read back"),
        ('{"fields": {"content": {"open_pattern": "("}}}', "does not read back"),
        (json.dumps(OWN_RESPONSE), "does not read back"),
        (None, r"response\.json"),
    ],
)
def test_a_bad_response_template_is_refused(tmp_path, text, message):
    if text:
        (tmp_path / "response.json").write_text(text)
    with pytest.raises(rl.InputError, match=message):
        ReplyParser(ChatEncoder(family_tokenizer("qwen2_5"), {}), str(tmp_path / "response.json"))
