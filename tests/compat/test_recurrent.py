"""The private names in transformers' files of recurrent models."""

import importlib

import pytest

from nemo_rl_lite.utils.compat.recurrent import (
    DELTA_RULE,
    MAMBA2_SCAN,
    RECURRENT_CONVOLUTION,
    RECURRENT_MASK,
    globals_called,
)


@pytest.mark.parametrize(
    ("family", "layer", "scan"),
    [("qwen3_5", "Qwen3_5GatedDeltaNet", DELTA_RULE), ("nemotron_h", "NemotronHMamba2Mixer", MAMBA2_SCAN)],
)
def test_a_layer_calls_the_globals_that_we_wrap(family, layer, scan):
    source = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    assert {RECURRENT_CONVOLUTION, scan} <= globals_called(getattr(source, layer).forward)
    assert {RECURRENT_MASK, RECURRENT_CONVOLUTION, scan} <= set(vars(source))
