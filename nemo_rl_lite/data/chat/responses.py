"""Tokenizes an environment's response to a sampled reply. The reply's own tokens stay as they were sampled."""

from itertools import takewhile

from nemo_rl_lite.data.chat import probes
from nemo_rl_lite.data.chat.coverage import refuse_missing
from nemo_rl_lite.data.chat.encoder import ChatEncoder
from nemo_rl_lite.data.chat.messages import Message, Tools, tool_name
from nemo_rl_lite.data.readers.rows import BadExample

_MARK = probes.mark(0)
_UNKNOWN_TOOL = "tool"


def _called_name(reply: str, result: Message, tools: Tools) -> str:
    """Returns the result's name, or else that of the tool which the reply mentions last."""
    names = map(tool_name, tools or ())
    mentioned = [name for name in names if name and name in reply]
    return result.get("name") or max(mentioned, key=lambda name: (reply.rindex(name), len(name)), default=_UNKNOWN_TOOL)


def _with_calls(messages: list[Message], tools: Tools, marked: int) -> list[Message]:
    """Puts a made-up call in place of each sampled reply that has results, as many templates write none otherwise."""
    messages = list(messages)
    for index, message in enumerate(messages):
        results = list(takewhile(lambda turn: turn["role"] == "tool", messages[index + 1 :]))
        if message["role"] != "assistant" or "tool_calls" in message or not results:
            continue
        names = [_called_name(message["content"], result, tools) for result in results]
        call_id = results[0].get("tool_call_id", probes.CALL_ID)
        messages[index] = probes.calling(probes.call(names[0], _MARK if index == marked else "a", call_id))
        messages[index + 1] = {"tool_call_id": call_id} | results[0]
        for offset, name in enumerate(names, 1):
            messages[index + offset] = {"name": name} | messages[index + offset]
    return messages


def _text_after_reply(encoder: ChatEncoder, messages: list[Message], reply_index: int, tools: Tools) -> str:
    """Returns the template's text from the end of a reply's words to the start of the next reply."""
    writer = encoder.writer
    call_tail = writer.markup.call_tail
    if call_tail is not None:
        messages = _with_calls(messages, tools, reply_index)
    is_call = "tool_calls" in messages[reply_index]
    if not is_call:
        messages = [*messages[:reply_index], probes.reply(_MARK), *messages[reply_index + 1 :]]
    refuse_missing(writer.coverage.missing_in_prompt(writer.template, messages, tools) - {"tool_calls"})
    earlier_marks = str([messages[:reply_index], tools]).count(_MARK)  # users' text may hold the mark too
    text = writer.prompt(messages, tools).text.split(_MARK, earlier_marks + 1)[-1]
    if not is_call or call_tail is None:
        return text
    if not text.startswith(call_tail):
        raise BadExample("the chat template rewrites a tool call once it has a result, so a sampled one cannot be kept")
    return text.removeprefix(call_tail)


def response_ids(
    encoder: ChatEncoder, conversation: list[Message], response: list[Message], tools: Tools, last_token: int
) -> list[int]:
    """Tokenizes what follows the sampled reply that ends `conversation`: its closing, `response`, and the next opening.

    If the reply's `last_token` is a stop token, the model has closed it itself.
    """
    messages = encoder.escaped([*conversation, *response])
    text = _text_after_reply(encoder, messages, len(conversation) - 1, encoder.escaping.other(tools))
    ids = encoder.guard.ids_after("0", text)
    encoder.notes.clear()
    if last_token not in encoder.stop_ids:
        return ids

    markup = encoder.writer.markup
    to_id = encoder.tokenizer.convert_tokens_to_ids
    closers = {*encoder.terminator_ids, *([to_id(markup.history_end)] if markup.history_end else [])}
    end = next((index for index, token in enumerate(ids) if token in closers), None)
    if end is None:
        return ids
    must_stay = ids[end] != last_token and ids[end] in map(to_id, markup.openers)
    return ids[end:] if must_stay else ids[end + 1 :]
