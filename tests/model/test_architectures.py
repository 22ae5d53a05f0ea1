"""The sweep over architectures, for the twenty most used. None may be wrong, and none may lose a layout."""

import pytest

from tests.model.sweep_architectures import check

MIXTURES = ["deepseek_v3", "glm4_moe", "gpt_oss", "mixtral", "qwen3_5_moe", "qwen3_moe", "qwen3_next"]
DENSE = ["gemma2", "gemma3", "gemma4", "granite", "llama", "mistral", "nemotron_h", "olmo3", "phi3", "qwen2", "qwen3"]
MOST_USED = [*MIXTURES, *DENSE, "qwen3_5", "smollm3"]
# Gemma 4 has inputs for each layer, and the others have no tensor-parallel plan.
REFUSED = {("gpt_oss", "sp"), ("nemotron_h", "sp"), ("gemma4", "sp")}

pytestmark = pytest.mark.long


def assert_verdict(workers, model_type, layout):
    verdict, detail = check(workers, model_type, layout)
    assert verdict == ("refused" if (model_type, layout) in REFUSED else "packed"), detail


@pytest.mark.parametrize("model_type", MOST_USED)
def test_on_one_worker(local_group, model_type):
    assert_verdict(local_group, model_type, "one")


@pytest.mark.parametrize("model_type", MOST_USED)
def test_on_two_workers(two_workers, model_type):
    for layout in ("sp", "cp", "ep") if model_type in MIXTURES else ("sp", "cp"):
        assert_verdict(two_workers, model_type, layout)
    if model_type == "gemma4":
        assert_verdict(two_workers, model_type, "tp")
