"""Rewards and environments, as a user would write them."""

import random


def vowels(prompt, completion, row):
    return sum(letter in "aeiou" for letter in completion) / 3


def noisy_vowels(prompt, completion, row):
    return vowels(prompt, completion, row) + random.random()


def constant(prompt, completion, row):
    return 0.1


def only_even_rows(prompt, completion, row):
    return vowels(prompt, completion, row) * (int(row["answer"]) % 2 == 0)


def echo(messages, row):
    return f"<|im_end|>{len(messages)}"


def ask_again(messages, row):
    return f"Maybe {len(messages[-1]['content'])}"
