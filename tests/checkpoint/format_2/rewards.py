def vowels(prompt, completion, row):
    return sum(letter in "aeiou" for letter in completion) / 3


def again(messages, row):
    return "Again"
