"""DPO and SFT the plain way: stock transformers, one sequence at a time, with none of our model or loss code."""

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

BETA = 0.1


def stock_model(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager").eval()


def stock_logprobs(model, prompt, reply):
    logits = model(torch.tensor([[*prompt, *reply]]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return -F.cross_entropy(logits, torch.tensor(reply), reduction="none")


def stock_dpo_loss(policy, reference, groups):
    losses = []
    for group in groups:
        with torch.no_grad():
            before = [stock_logprobs(reference, group.prompt, reply).sum() for reply in group.continuations]
        after = [stock_logprobs(policy, group.prompt, reply).sum() for reply in group.continuations]
        losses.append(F.softplus(-BETA * ((after[0] - before[0]) - (after[1] - before[1]))))
    return torch.stack(losses).mean()


def stock_loss_and_gradients(folder, groups, dtype=torch.float32):
    """With the policy moved off the reference as `drift` moves it, since at the start every loss is ln 2."""
    policy = drift(stock_model(folder)).to(dtype)
    loss = stock_dpo_loss(policy, stock_model(folder, dtype), groups)
    loss.backward()
    return loss.item(), {name: parameter.grad for name, parameter in policy.named_parameters()}


@torch.no_grad()
def drift(model):
    for parameter in model.parameters():
        parameter.mul_(1.05)
    return model


def assert_gradients_close(got, want, tolerance=1e-4):
    assert got.keys() == want.keys()
    # Some gradients, such as a key bias's, are zero but for rounding.
    floor = 1e-2 * max(gradient.norm() for gradient in want.values())
    for name, gradient in want.items():
        assert (got[name] - gradient).norm() <= tolerance * max(gradient.norm(), floor), name


def stock_sft_loss(model, tokenizer, conversations):
    """transformers' own loss, with labels on what the template adds for each assistant turn."""
    labelled = []
    for messages in conversations:
        ids = tokenizer.apply_chat_template(messages).input_ids
        labels = [-100] * len(ids)
        for n in (n for n, message in enumerate(messages) if message["role"] == "assistant"):
            start = len(tokenizer.apply_chat_template(messages[:n], add_generation_prompt=True).input_ids)
            end = len(tokenizer.apply_chat_template(messages[: n + 1]).input_ids)
            labels[start:end] = ids[start:end]
        labelled.append((torch.tensor([ids]), torch.tensor([labels])))
    count = sum((labels >= 0).sum() for _, labels in labelled)
    return sum(model(ids, labels=labels, num_items_in_batch=count, use_cache=False).loss for ids, labels in labelled)
