"""Settings and checks for the exact sampler, whichever engine runs it."""

from tests.support import user_functions
from tests.support.sampling import take_step

LORA = "policy.dtensor_cfg.lora_cfg.enabled=true"
COLD = "policy.generation.temperature=0.6"
HOT = "policy.generation.temperature=1.5"
TOP_P = "policy.generation.top_p=0.9"
TOP_K = "policy.generation.top_k=50"
TURNS = f"grpo.environment='{user_functions.__file__}:ask_again'", "grpo.max_rollout_turns=3"


def assert_exact_steps(grpo, steps=4):
    """Each step but the first samples from the weights of another refit."""
    assert grpo.is_exact
    history = [take_step(grpo) for _ in range(steps)]
    for metrics in history:
        assert metrics["train/sampler_must_be_exact"] == 1
        assert metrics["train/sampler_mismatched_tokens"] == metrics["train/filtered_token_misses"] == 0
        assert metrics["train/token_mult_prob_error"] == metrics["train/sampling_importance_ratio"] == 1
    assert history[-1]["train/kl_penalty"] > 1e-4  # so the weights have moved
    return history
