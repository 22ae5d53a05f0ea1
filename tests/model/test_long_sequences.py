"""A window or a softcap costs no memory that grows with the square of the length."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from nemo_rl_lite.algorithms.sft.loss import sft_loss
from nemo_rl_lite.batch import Group
from nemo_rl_lite.cluster.local import local_workers
from nemo_rl_lite.config.schema import ClusterConfig
from tests.support.runs import load_policy

TOKENS = 16_384


def resident_mib(field):
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1024


def memory_mib(folder):
    """Returns the process's peak memory in a step on one long sequence, and how much of it the step added."""
    with local_workers(ClusterConfig(launcher="local", gpus_per_node=0)) as workers:
        policy = load_policy(workers, folder, tokens=TOKENS, reference=None, max_total_sequence_length=TOKENS)
        before = resident_mib("VmRSS")
        policy.forward_backward([Group([5], [[3 + n % 300 for n in range(TOKENS - 1)]])], sft_loss)
        return resident_mib("VmHWM"), resident_mib("VmHWM") - before


@pytest.mark.long
def test_windows_and_softcaps_take_about_the_memory_of_plain_attention(tiny_model):
    folders = [tiny_model(family) for family in ("llama", "mistral", "gemma2")]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        peaks, added = zip(*processes.map(memory_mib, folders), strict=True)
    assert max(peaks) <= 1.5 * peaks[0]
    assert max(added) < TOKENS**2 / 2**20  # a byte for each attention score
