"""Runs a tiny random model of every causal LM in transformers against the stock forward. CI runs the most used.

Usage: python -m tests.model.sweep_architectures [LAYOUT ...] [--only MODEL_TYPE ...]. It exits 1 if any is accepted but
wrong. All layouts but `one` and `fp8` use two workers, and `fp8` turns FP8 on where bfloat16 is checked.
"""

import argparse
import contextlib
import functools
import gc
import io
import itertools
import sys
import tempfile
import warnings
from collections import Counter

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from nemo_rl_lite.cluster.local import local_workers
from nemo_rl_lite.config.schema import ClusterConfig
from nemo_rl_lite.model.pretrained import quiet_transformers
from nemo_rl_lite.utils.errors import InputError, summarize
from tests.support.layouts import cpu_workers, mesh, whole_gradients
from tests.support.oracle import assert_gradients_close, stock_loss_and_gradients
from tests.support.runs import DPO_LOSS, load_policy
from tests.support.tiny import VOCABULARY, random_pairs

SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd emb_dim word_embed_proj_dim embedding_size lru_width",
    48: "intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim moe_intermediate_size dff "
    "shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp",
    20: "sliding_window attention_chunk_size window_size attention_window_size",  # wider than the start-up probe
    16: "head_dim global_head_dim v_head_dim kv_lora_rank q_lora_rank mamba_d_state state_size ssm_state_size "
    "linear_key_head_dim linear_value_head_dim chunk_size mamba_chunk_size hidden_size_per_layer_input",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_attention_heads n_head n_heads "
    "num_heads decoder_attention_heads encoder_attention_heads num_key_value_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads",
    2: "num_experts_per_tok moe_k pad_token_id bos_token_id eos_token_id",
    1: "n_group topk_group",
}
SMALL = {key: size for size, keys in SIZES.items() for key in keys.split()} | {"initializer_range": 0.1}
LAYOUTS = {
    "one": {},
    "fp8": {},
    "tp": mesh(tp=2),
    "sp": mesh(tp=2) | {"sequence_parallel": True},
    "cp": mesh(cp=2),
    "ep": {"expert_parallel_size": 2},
}
PAIRS = random_pairs(3)


def shrunk(config):
    settings = {key: SMALL[key] for key in config.to_dict() if key in SMALL}
    if "qk_rope_head_dim" in settings:
        settings.pop("head_dim", None)
    if "is_decoder" in config.to_dict():
        settings |= {"is_decoder": True, "is_encoder_decoder": False}
    parts = {key: getattr(config, key) for key in config.sub_configs}
    return settings | {key: {"model_type": part.model_type} | shrunk(part) for key, part in parts.items() if part}


def save_small_model(model_type, folder):
    config = AutoConfig.for_model(model_type, **shrunk(AutoConfig.for_model(model_type)))
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config).num_parameters() > 20e6:
            raise ValueError("it stays large")
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


@functools.lru_cache(1)  # a model's layouts are checked one after another
def small_model(model_type):
    """Returns its folder, which lasts as long as this result, and the stock loss and gradients."""
    folder = tempfile.TemporaryDirectory()
    save_small_model(model_type, folder.name)
    return folder, *stock_loss_and_gradients(folder.name, PAIRS)


def load(workers, folder, precision, layout):
    with contextlib.redirect_stdout(io.StringIO()) as notes:
        fp8 = {"enabled": layout == "fp8" and precision == "bfloat16"}
        return load_policy(workers, folder.name, precision, mesh=LAYOUTS[layout], fp8_cfg=fp8), notes.getvalue()


def drift(worker):
    worker.models["policy"].optimizer.zero_grad()
    for parameter in worker.models["policy"].lm.parameters():
        parameter.detach().mul_(1.05)


def check(workers, model_type, layout):
    """Returns a verdict and its detail, or raises if the model is accepted but wrong."""
    try:
        folder, loss, gradients = small_model(model_type)
    except Exception as error:
        return "untested", f"no tiny stock model runs: {summarize(error)}"
    try:
        policy, notes = load(workers, folder, "float32", layout)
    except InputError as error:
        return "refused", str(error)
    first = policy.forward_backward(PAIRS, DPO_LOSS).metrics
    assert first["ref_logprob_max_abs_diff"] == 0, "not exact"
    workers.apply(drift)
    assert abs(policy.forward_backward(PAIRS, DPO_LOSS).metrics["loss"] - loss) < 1e-5, "another loss"
    ours = whole_gradients(workers)
    assert_gradients_close(ours, {name: own for name, own in gradients.items() if own is not None}, tolerance=1e-3)
    try:
        policy, _ = load(workers, folder, "bfloat16", layout)
        rounded = policy.forward_backward(PAIRS, DPO_LOSS).metrics
    except InputError as error:
        return "fp32 only", str(error)
    assert rounded["ref_logprob_max_abs_diff"] == 0, "not exact in bfloat16"
    tolerance = 0.05 if layout == "fp8" else 0.02  # an FP8 product is itself off by 3% to 5%
    assert abs(rounded["sft_loss"] / first["sft_loss"] - 1) < tolerance, "another likelihood in bfloat16"
    if "share a pack" not in notes:
        return "packed", ""
    return "unpacked", notes.partition("share a pack: ")[2].splitlines()[0]


def probe_each_model_once(worker):
    """The probe is the same in every layout and precision, and takes a third of the time."""
    from nemo_rl_lite.model import loading

    read, latest = loading._read, {}

    def read_once(config, *others):
        if latest.get("name") != config.model_name:
            latest.update(result=read(config, *others), name=config.model_name)
        spec, weights = latest["result"]
        return spec, dict(weights)

    loading._read = read_once
    gc.freeze()


class Workers(contextlib.ExitStack):
    """Starts one worker in this process and two on Ray, each when first needed."""

    @functools.cached_property
    def one(self):
        return self._started(local_workers(ClusterConfig(launcher="local", gpus_per_node=0)))

    @functools.cached_property
    def two(self):
        return self._started(cpu_workers(2))

    def _started(self, starting):
        workers = self.enter_context(starting)
        workers.apply(probe_each_model_once)
        return workers

    def restart(self):
        """After a failure, a rank may still wait in a collective."""
        self.close()
        for name in ("one", "two"):
            vars(self).pop(name, None)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("layouts", nargs="*", default=list(LAYOUTS), help=", ".join(LAYOUTS))
    parser.add_argument("--only", nargs="+", default=MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    options = parser.parse_args()
    quiet_transformers()
    warnings.simplefilter("ignore")
    counts = {layout: Counter() for layout in options.layouts}
    with Workers() as workers:
        for model_type, layout in itertools.product(options.only, options.layouts):
            try:
                verdict, detail = check(workers.two if LAYOUTS[layout] else workers.one, model_type, layout)
            except Exception as error:
                verdict, detail = "WRONG", f"{summarize(error)} ... {str(error).strip()[-200:]!r}"
                workers.restart()
            counts[layout][verdict] += 1
            print(f"{verdict:9} {layout:4} {model_type:26} {detail[:300]}", flush=True)
    for layout, verdicts in counts.items():
        print(layout, dict(verdicts))
    return int(any(verdicts["WRONG"] for verdicts in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
