"""Takes the first rank's step at full size, on shapes alone.

    SIMULATED_GPU=dry python -m tests.simulated_gpu.dry_run dpo size=8b-1node [KEY=VALUE ...] [--system 2000]

Reading the weights, and the start-up checks that compare values, are left out. All else is the product's own code.
"""

import argparse
import functools
import random
import tempfile
from dataclasses import asdict, dataclass

import torch

import nemo_rl_lite as rl
from nemo_rl_lite.algorithms.dpo.loss import dpo_loss
from nemo_rl_lite.algorithms.grpo.loss import grpo_loss
from nemo_rl_lite.algorithms.kto.loss import kto_loss
from nemo_rl_lite.algorithms.sft.loss import sft_loss
from nemo_rl_lite.batch import Group, Totals, build_pack
from nemo_rl_lite.generation.transport import Link
from nemo_rl_lite.model import loading
from nemo_rl_lite.model.heads import LOGPROBS
from nemo_rl_lite.model.pretrained import load_model_config
from nemo_rl_lite.model.sizes import meta_model
from nemo_rl_lite.model.transforms import attention, experts
from nemo_rl_lite.ops import grouped_linear
from nemo_rl_lite.ops.sampling import PLAIN, Sampling
from nemo_rl_lite.parallel import expert
from nemo_rl_lite.runner.planning import Planner
from nemo_rl_lite.workers import loader
from nemo_rl_lite.workers.refit import RefitRequest, RefitWorker
from nemo_rl_lite.workers.trainer import BatchRequest
from tests.simulated_gpu import IS_DRY, cost, runtime
from tests.simulated_gpu.ledger import LEDGER
from tests.simulated_gpu.models import save_config

GB = 1e9
PACKS = 2
READS_METRICS = ("_as_floats", "on_host")  # the functions that may wait in a batch, after its last pack
SIZES_OF_AN_EXCHANGE = "for the sizes of an exchange"  # the one wait in a layer, under expert parallelism


@dataclass(frozen=True)
class Workload:
    """An example's tokens. All share the system prompt."""

    system: int = 0
    prompt: int = 256
    reply: int = 768


def _spec_without_weights(config, seed, scores):
    lm = meta_model(load_model_config(config.model_name))
    model = lm.model
    first = {weight: name for name, weight in model.named_parameters()}
    names = {name: first[weight] for name, weight in model.named_parameters(remove_duplicate=False)}
    buffers = {name: torch.ones_like(buffer, device="cpu") for name, buffer in model.named_buffers()}
    layout = {"shares_prompts": True, "skipping_obstacle": None, "probe": None, "notes": []}
    spec = loading.ModelSpec(model.config, attention.IMPLEMENTATION, {}, buffers, names, lm.transform, **layout)
    loading.choose_trained(lm, config, seed, torch.device("meta"))
    return spec, {name: torch.zeros(()).expand(weight.shape) for name, weight in lm.named_parameters()}


def _even_shares(total, count):
    return [len(share) for share in torch.empty(total, 0).tensor_split(count)]


def _balanced_rows():
    """Stands in for the counts of an exchange between experts' owners: every rank gets an equal share."""
    exchange = expert.run_on_owners
    rows = []

    def noting_rows(own_experts, x, counts, mesh):
        rows[:] = _even_shares(len(x), mesh.size())
        return exchange(own_experts, x, counts, mesh)

    def rows_by_rank(*_):
        LEDGER.wait(SIZES_OF_AN_EXCHANGE)
        return [list(rows), list(rows)]

    experts.run_on_owners = noting_rows
    return rows_by_rank


def _with_balanced_counts(one_by_one):
    """Stands in for the experts' counts where float32 reads them on the host, as in GRPO's diagnosis."""

    def run(x, weight, bias, counts):
        LEDGER.wait("the experts' counts")
        return one_by_one(x, weight, bias, torch.tensor(_even_shares(len(x), len(counts))))

    return run


def _full_pack(config, workload):
    """As many groups as the budget holds. In GRPO, whose groups may split, a part of one more fills the rest."""
    rng = random.Random(0)

    def tokens(count):
        return [rng.randrange(5, 30_000) for _ in range(count)]

    size = config.grpo.num_generations_per_prompt if config.algorithm == "grpo" else config.unsplit_sequences
    system, groups = tokens(workload.system), []
    room = config.policy.sequence_packing.train_mb_tokens - len(system)
    while (replies := min(size, (room - workload.prompt) // (workload.reply - 1))) >= config.unsplit_sequences:
        names = ("advantages", "sampler_logprobs") if config.algorithm == "grpo" else ("reference_logprobs",)
        if config.algorithm == "kto":
            names = ("label", "kl")
        values = {name: [[0.0] * workload.reply] * replies for name in names}
        continuations = [tokens(workload.reply) for _ in range(replies)]
        groups.append(Group(system + tokens(workload.prompt), continuations, values=values))
        room -= workload.prompt + replies * (workload.reply - 1)
    return build_pack(groups), Totals.of(groups * PACKS)


def _loss(config):
    if config.algorithm == "grpo":
        return functools.partial(grpo_loss, config.loss_fn)
    if config.algorithm == "kto":
        return functools.partial(kto_loss, config.kto)
    return functools.partial(dpo_loss, config.dpo) if config.algorithm == "dpo" else sft_loss


class Phases:
    """Collects what the ledger counted, phase by phase."""

    def __init__(self):
        self.peaks, self.hazards = {}, []

    def end(self, name):
        LEDGER.catch_up()
        self.peaks[name] = LEDGER.peak
        self.hazards += LEDGER.hazards
        LEDGER.reset()


def _between_steps(rank, config, pack, phases):
    """GRPO's diagnosis, and a refit."""
    generation = config.policy.generation
    for dtype in (None, torch.float32, torch.bfloat16):
        rank.forward([pack], "policy", LOGPROBS, dtype)
    phases.end("diagnosis")
    if generation.colocated.enabled:
        rank.offload()
    LEDGER.reset()
    rank.open_link(Link("memory"))
    request = RefitRequest("policy", int(generation.refit_bucket_mib * 2**20), torch.bfloat16, False, False)
    for index in range(len(rank.plan_refit(request))):
        rank.send_bucket(index)
    rank.release_bucket()
    phases.end("refit")
    engine = generation.vllm_cfg.gpu_memory_utilization * runtime.MEMORY  # as vLLM takes it
    phases.peaks["sampling"] = engine + LEDGER.used * generation.colocated.enabled


def _take_step(config, workload):
    loader.read_on_first_rank = _spec_without_weights
    loader.check_model_parallel = lambda *_: []
    loader.check_flash = lambda *_: None
    expert.rows_by_rank = _balanced_rows()
    grouped_linear._one_by_one = _with_balanced_counts(grouped_linear._one_by_one)
    plan = Planner(config, runtime.MEMORY).plan({})
    pack, totals = _full_pack(config, workload)
    sampling = PLAIN
    if config.algorithm == "grpo":
        generation = config.policy.generation
        sampling = Sampling(generation.temperature, generation.top_p, generation.top_k)

    rank, phases = RefitWorker(), Phases()
    rank.connect(0, plan.hardware.workers, "", "cuda")
    rank.load(loader.LoadRequest("policy", config.policy, 0, reference=config.reference))
    policy = rank.models["policy"]
    if config.policy.fp8_cfg.enabled:
        rank.calibrate_fp8([pack], "policy", totals)
    if config.algorithm == "grpo" and generation.colocated.enabled:
        rank.offload()
        rank.onload()
    policy.allocate_optimizer_state()  # as after an earlier step
    phases.end("load")

    rank.begin_measuring(None)
    inputs = {"reference_logprobs": "reference"} if config.reference else {}
    rank.run_batch([pack] * PACKS, "policy", BatchRequest(_loss(config), totals, True, sampling, inputs))
    waits = [wait for wait in LEDGER.waits if not wait.endswith(SIZES_OF_AN_EXCHANGE)]
    waits_in_packs = [wait for wait in waits if not wait.startswith(READS_METRICS)]
    rank.step("policy", 1e-6)
    step = sum(LEDGER.costs.values(), cost.Cost())
    result = asdict(step) | {
        "tokens": PACKS * len(pack.input_ids),
        "recomputed_layers": policy.lm.recomputed_layers * config.policy.dtensor_cfg.activation_checkpointing,
        "parts": {part: asdict(own) for part, own in LEDGER.costs.items()},
        "traffic": LEDGER.traffic,
        "waits": LEDGER.waits.total(),
        "waits_in_packs": waits_in_packs,
    }
    result["mfu"] = rank.end_measuring().flops / step.seconds / cost.PEAK_FLOPS
    phases.end("step")
    if config.algorithm == "grpo":
        _between_steps(rank, config, pack, phases)
    planned = {"planned_peak": plan.gpu_peak, "planned_step": sum(plan.training.values()), "fits": plan.fits}
    return result | planned | {"peak": max(phases.peaks.values()), "peaks": phases.peaks, "hazards": phases.hazards}


def dry_run(algorithm, overrides, workload):
    """It patches the product and joins a process group, so it needs a process of its own."""
    load = functools.partial(rl.load_config, algorithm, "data.train.data_path=unread", *overrides)
    with tempfile.TemporaryDirectory() as folder:
        model = save_config(load().policy.model_name, folder)
        return _take_step(load(f"policy.model_name={model}"), workload)


def summary(result):
    return (
        f"{result['peak'] / GB:.1f} GB at the peak, {result['peaks']['step'] / GB:.1f} in the step "
        f"({result['planned_step'] / GB:.1f} planned); {result['recomputed_layers']} layers recomputed; "
        f"{result['launches']} launches, {result['bytes'] / GB:.0f} GB moved, {result['traffic'] / GB:.0f} GB sent; "
        f"{result['waits']} host waits, {len(result['waits_in_packs'])} in packs; {len(result['hazards'])} hazards; "
        f"estimated {result['seconds']:.3f} s and {result['mfu']:.1%} MFU"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("algorithm")
    parser.add_argument("overrides", nargs="*")
    for name, default in asdict(Workload()).items():
        parser.add_argument(f"--{name}", type=int, default=default, help="its tokens; default: %(default)s")
    arguments = parser.parse_intermixed_args()
    if not IS_DRY:
        parser.error("set SIMULATED_GPU=dry")
    workload = Workload(arguments.system, arguments.prompt, arguments.reply)
    result = dry_run(arguments.algorithm, arguments.overrides, workload)
    print(summary(result))
    print("  peaks:", ", ".join(f"{phase} {size / GB:.1f} GB" for phase, size in result["peaks"].items()))
    for part, own in sorted(result["parts"].items(), key=lambda item: -item[1]["seconds"]):
        print(f"  {part:10}{own['launches']:7} launches{own['bytes'] / GB:7.0f} GB{own['seconds']:8.3f} s")
    for problem in (*result["waits_in_packs"], *result["hazards"]):
        print(f"  {problem}")


if __name__ == "__main__":
    main()
