"""Checks a kernel of attention with sinks against transformers' eager attention for gpt-oss, in fp64."""

from types import SimpleNamespace

import torch
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

from nemo_rl_lite.batch import Segment
from nemo_rl_lite.ops.attention.contexts import Contexts
from tests.support.operators import ATTENTION_SCALE, assert_near, both_ways, noise
from tests.support.recurrence import by_sequence

# So many share the prompt that FlashAttention takes several calls.
SEGMENTS = [Segment(150, None), Segment(1, 0), *[Segment(7, 1)] * 16, Segment(17, None), Segment(1, None)]


def assert_sinks_near_fp64(attend, device, window, dtype, tolerance):
    contexts = Contexts(SEGMENTS, device, window)
    tokens = contexts.starts[-1]
    inputs = [*noise((tokens, 4, 16), (tokens, 2, 16), (tokens, 2, 16)), torch.tensor([-3.0, 0.5, 3.0, 6.0])]
    inputs = [tensor.to(dtype) for tensor in inputs]

    def stock(q, k, v, sinks):
        layer = SimpleNamespace(sinks=sinks, num_key_value_groups=2, training=False)

        def one_sequence(*own):
            visible = torch.ones(len(own[0]), len(own[0])).tril().triu(1 - (window or tokens))
            heads_first = (x.transpose(0, 1)[None] for x in own)
            return eager_attention_forward(layer, *heads_first, visible.log(), ATTENTION_SCALE)[0][0]

        return by_sequence(SEGMENTS, one_sequence, q, k, v)

    def ours(q, k, v, sinks):
        return attend(q, k, v, contexts, ATTENTION_SCALE, sinks=sinks)

    assert_near(both_ways(ours, inputs, dtype, device), both_ways(stock, inputs, torch.float64), tolerance)
