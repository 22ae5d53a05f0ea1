"""Agents, as a user would write them."""

import asyncio

import openai

SHARED = openai.AsyncOpenAI(base_url="http://127.0.0.1/v1", api_key="none")  # each episode replaces both


def user(text):
    return {"role": "user", "content": text}


def vowels(text):
    return sum(letter in "aeiou" for letter in text) / 3


def chats(base_url, api_key, row):
    messages = [user(row["prompt"])]
    with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(2):
            choice = client.chat.completions.create(model="policy", messages=messages, stop=["e", "s"]).choices[0]
            reply = choice.message
            assert not {"e", "s"} & set(reply.content)
            messages += [reply, user("Go on")]
    return vowels(reply.content)


async def branches(base_url, api_key, row):
    """Forks after its first reply, edits that reply, and starts anew. It leaves the reward to grpo.rewards."""
    client = SHARED.with_options(base_url=base_url, api_key=api_key)

    async def ask(*messages):
        return (await client.chat.completions.create(model="policy", messages=messages)).choices[0].message

    question = user(row["prompt"])
    first = await ask(question)
    await asyncio.gather(ask(question, first, user("Why?")), ask(question, first, user("Are you sure?")))
    await ask(question, {"role": "assistant", "content": "Maybe, who knows."}, user("Why?"))
    await ask({"role": "system", "content": "Sum up."}, user(first.content))
