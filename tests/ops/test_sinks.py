"""Attention with sinks on a CPU, against fp64."""

import pytest
import torch

from nemo_rl_lite.ops.attention import by_blocks, on_cpu
from tests.support.sinks import assert_sinks_near_fp64


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)], ids=str)
@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize("attend", [on_cpu, by_blocks])
def test_outputs_and_gradients_are_near_fp64(attend, window, dtype, tolerance):
    assert_sinks_near_fp64(attend, torch.device("cpu"), window, dtype, tolerance)
