import pytest
import torch
from torch.profiler import profile

from nemo_rl_lite.ops.checksum import MODULUS, checksum
from tests.support.runs import grpo_config, start_grpo


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_checksum_adds_up_over_parts_and_sees_the_smallest_changes(dtype):
    weight = torch.randn(600, 500, generator=torch.Generator().manual_seed(0)).to(dtype)
    whole = checksum(weight, dtype)
    assert sum(checksum(part, dtype) for part in (*weight.split(99, dim=1), torch.zeros(9))) % MODULUS == whole
    assert checksum(weight.T.float(), dtype) == whole
    nudged = weight.clone()
    nudged.view(torch.int16)[0, 0] += 1  # these two would cancel in a plain sum
    nudged.view(torch.int16)[1, 0] -= 1
    assert whole not in (checksum(nudged, dtype), checksum(-weight, dtype))


def test_a_refits_extra_memory_follows_the_bucket_and_not_the_model(tiny_model, tmp_path):
    def peak_bytes(mib):
        config = grpo_config(tiny_model("deep llama"), tmp_path, f"policy.generation.refit_bucket_mib={mib}")
        with start_grpo(config) as grpo, profile(profile_memory=True) as recording:
            grpo.sampler.refit(1)
        events = sorted(recording.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        return torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max()

    assert peak_bytes(0.25) < 3 * 0.25 * 2**20  # a bucket, and the checksum's scratch space
    assert peak_bytes(99) > 9 * 0.25 * 2**20
