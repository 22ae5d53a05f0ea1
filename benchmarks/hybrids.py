"""Times DPO's forward and backward passes on small random hybrids, packed and one sequence at a time.

    python benchmarks/hybrids.py [--prompt 1024] [--reply 128] [--gpu]

On a CPU it counts the process's CPU time, so set OMP_NUM_THREADS=1.
"""

import argparse
import contextlib
import functools
import io
import random
import tempfile
import time
from typing import Any
from unittest import mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from nemo_rl_lite.algorithms.dpo.config import DPOSection
from nemo_rl_lite.algorithms.dpo.loss import dpo_loss
from nemo_rl_lite.batch import Group
from nemo_rl_lite.cluster.local import local_workers
from nemo_rl_lite.cluster.model import load_model
from nemo_rl_lite.config.schema import ClusterConfig, PackingConfig, PolicyConfig
from nemo_rl_lite.model import probe
from nemo_rl_lite.model.pretrained import quiet_transformers

VOCABULARY = 2048
REPEATS = 3
_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 256, "intermediate_size": 768, "head_dim": 64}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
_DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
_MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 64, "ssm_state_size": 32, "n_groups": 2, "chunk_size": 32}
MODELS: dict[str, dict[str, Any]] = {
    "qwen3_5_text": _DELTA | {"num_hidden_layers": 4},
    "qwen3_5_moe_text": _DELTA | _EXPERTS | {"num_hidden_layers": 4, "shared_expert_intermediate_size": 256},
    "nemotron_h": _MAMBA | {"layers_block_type": ["linear_attention", "mlp"] * 2 + ["full_attention", "mlp"]},
    "gpt_oss": {"num_hidden_layers": 4, "num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 256},
}


def seconds(folder: str, pair: Group, on_gpu: bool, packed: bool) -> float:
    """Returns the least time of a few passes over one pair, the reference's forward included."""
    tokens = sum(pair.sequence_lengths)
    config = PolicyConfig(
        model_name=folder,
        precision="bfloat16-mixed" if on_gpu else "float32",
        max_total_sequence_length=tokens,
        sequence_packing=PackingConfig(train_mb_tokens=tokens),
    )
    refusing = mock.patch.object(probe, "_packed", side_effect=ValueError("it is the baseline"))
    clock = time.perf_counter if on_gpu else time.process_time
    with local_workers(ClusterConfig(launcher="local", gpus_per_node=int(on_gpu))) as workers:
        with contextlib.nullcontext() if packed else refusing:
            policy = load_model(workers, config, "resident", seed=0, sample=[pair])
        if policy.report.shares_prompts != packed:
            raise RuntimeError(f"the model did not take the layout to be timed: {policy.report.notes}")
        times = []
        for _ in range(REPEATS):
            start = clock()
            policy.forward_backward([pair], functools.partial(dpo_loss, DPOSection()))
            times.append(clock() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompt", type=int, default=1024, help="its tokens")
    parser.add_argument("--reply", type=int, default=128, help="the tokens of each of the two")
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_args()
    quiet_transformers()
    tokens = functools.partial(random.Random(0).choices, range(1, VOCABULARY))
    pair = Group(tokens(k=options.prompt), [tokens(k=options.reply), tokens(k=options.reply)])
    for model_type, settings in MODELS.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            torch.manual_seed(0)
            config = AutoConfig.for_model(model_type, **_SIZES | settings)
            AutoModelForCausalLM.from_config(config).save_pretrained(folder)
            unpacked = seconds(folder, pair, options.gpu, packed=False)
            packed = seconds(folder, pair, options.gpu, packed=True)
        print(f"{model_type:18} unpacked {unpacked:.2f} s, packed {packed:.2f} s: {unpacked / packed:.2f}x", flush=True)


if __name__ == "__main__":
    main()
