"""The scalar head, against stock transformers run one sequence at a time."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from nemo_rl_lite.batch import Group, build_pack
from nemo_rl_lite.model.heads import ScalarHead
from nemo_rl_lite.model.logprob_model import LogprobModel
from nemo_rl_lite.model.pretrained import load_model
from nemo_rl_lite.model.probe import build_logprob_model
from nemo_rl_lite.ops.logprobs import LogitTransform
from tests.support.oracle import assert_gradients_close

SYSTEM = list(range(40, 50))  # long enough for two prompts to share
GROUPS = [
    Group([5], [[6], [7, 8]]),
    Group([*SYSTEM, 9, 10], [[11, 12, 13], [14, 15]], masks=[[True, False, True], [True, False]]),
    Group([*SYSTEM, 16], [[17, 18, 19, 20], [21]]),
]


def probed(folder):
    return build_logprob_model(load_model(folder), max_length=64)[0]


def run(lm, head, groups):
    return lm(build_pack([head.prepare(group) for group in groups], lm.shares_prompts), head)


def stock_classifier(folder):
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1, attn_implementation="eager").eval()


def stock_scalars(classifier, groups):
    sequences = [[*group.prompt, *continuation] for group in groups for continuation in group.continuations]
    return torch.cat([classifier(torch.tensor([ids]), use_cache=False).logits[0] for ids in sequences])


def scalar_head_of(classifier):
    return ScalarHead(classifier.score.weight[0].detach().clone().requires_grad_())


def trunk_gradients(model):
    return {name: weight.grad for name, weight in model.base_model.named_parameters()}


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "mixtral", "bloom"])
def test_scalars_and_their_gradients_are_the_stock_classifiers(tiny_model, family):
    lm = probed(tiny_model(family))
    assert lm.shares_prompts == (family != "bloom")
    classifier = stock_classifier(tiny_model(family))
    head = scalar_head_of(classifier)
    values = run(lm, head, GROUPS).values
    expected = stock_scalars(classifier, GROUPS)
    torch.testing.assert_close(values, expected)

    upstream = torch.linspace(-1, 2, len(expected))
    values.backward(upstream)
    expected.backward(upstream)
    assert_gradients_close(
        trunk_gradients(lm.model) | {"score": head.weight.grad},
        trunk_gradients(classifier) | {"score": classifier.score.weight.grad[0]},
    )


@pytest.mark.parametrize("shares_prompts", [True, False])
@pytest.mark.parametrize(("family", "length"), [("gpt2", 96), ("longrope", 24)])
def test_a_scalar_is_right_at_the_length_limit(tiny_model, family, length, shares_prompts):
    """One token more would be past GPT-2's last position, and would change LongRoPE's frequencies."""
    model = load_model(tiny_model(family))
    if shares_prompts:
        lm = build_logprob_model(model, length)[0]
    else:
        lm = LogprobModel(model, LogitTransform(), shares_prompts=False)
    assert lm.shares_prompts == shares_prompts
    groups = [Group([5, 6], [list(range(10, 8 + length)), [7]])]
    classifier = stock_classifier(tiny_model(family))
    torch.testing.assert_close(run(lm, scalar_head_of(classifier), groups).values, stock_scalars(classifier, groups))


def test_a_scalar_keeps_its_sequences_last_value_for_the_loss():
    group = Group([5], [[6, 7], [8]], separable=True, values={"label": [[0.0, 1.0], [2.0]]})
    prepared = ScalarHead(torch.ones(4)).prepare(group)
    assert prepared.separable
    assert build_pack([prepared]).values["label"].tolist() == [1.0, 2.0]
