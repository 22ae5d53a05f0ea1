"""With equal weights, the reference's logprobs are the policy's to the bit. Two workers: tests/cluster."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

from nemo_rl_lite.model.transforms import linears, norms
from nemo_rl_lite.utils.errors import RunError
from tests.support.marks import slow
from tests.support.runs import (
    DPO_LOSS,
    assert_exact_first_step,
    exactness_cases,
    load_policy,
    local_config,
    read_metrics,
    trained,
)
from tests.support.tiny import FAMILIES, random_pairs


@exactness_cases(("float32", False))
def test_one_worker(local_group, tiny_model, precision, checkpointing, compiled):
    counters.clear()
    policy = load_policy(local_group, tiny_model("llama"), precision, checkpointing=checkpointing, compile=compiled)
    assert local_group.worker.models["policy"].lm.model.config.attention_dropout == 0.5
    assert_exact_first_step(policy)
    assert (counters["stats"]["unique_graphs"] > 0) == compiled
    assert not any("recompile" in reason.lower() for reason in counters["unimplemented"])


@pytest.mark.parametrize("precision", ["bfloat16-mixed", slow("float32"), slow("bfloat16")])
@pytest.mark.parametrize("family", sorted(set(FAMILIES) - {"llama", "bert"}))
def test_other_families(local_group, tiny_model, family, precision):
    assert_exact_first_step(load_policy(local_group, tiny_model(family), precision, checkpointing=True))


@pytest.mark.parametrize("family", ["falcon mamba", "gemma4"])
def test_unusual_layers(local_group, tiny_model, family):
    assert_exact_first_step(load_policy(local_group, tiny_model(family)))


class Products(TorchDispatchMode):
    """Notes the dtypes of matrix products."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm):
            self.dtypes.add(args[0].dtype)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_our_bf16_matmul_and_torchs_are_each_exact_and_agree(local_group, tiny_model, monkeypatch, family):
    losses = {}
    for ours in (True, False):
        monkeypatch.setattr(linears, "uses_our_matmul", lambda *_, ours=ours: ours)
        policy = load_policy(local_group, tiny_model(family), "bfloat16-mixed")
        with Products() as products:
            losses[ours] = policy.forward_backward(random_pairs(4), DPO_LOSS).metrics["sft_loss"]
        assert (torch.bfloat16 in products.dtypes) != ours
        assert_exact_first_step(policy)
    assert losses[True] == pytest.approx(losses[False], rel=2e-3)


def test_checkpointing_recomputes_and_changes_no_bit(local_group, tiny_model):
    def gradients_and_forwards(checkpointing):
        policy = load_policy(local_group, tiny_model("gemma3"), tokens=4096, checkpointing=checkpointing)
        model, calls = local_group.worker.models["policy"].lm.model, []
        model.model.layers[0].self_attn.register_forward_hook(lambda *_: calls.append(1))
        policy.forward_backward(random_pairs(4), DPO_LOSS)
        return torch.cat([p.grad.to_local().flatten() for p in model.parameters()]), len(calls)

    (plain, once), (checkpointed, twice) = gradients_and_forwards(False), gradients_and_forwards(True)
    assert (once, twice) == (1, 2)
    assert torch.equal(plain, checkpointed)


@pytest.fixture
def grad_dependent_norm(monkeypatch):
    """A right RMSNorm, but for summing in another order when gradients are on."""

    def forward(self, x):
        squares = x.square().flip(-1) if torch.is_grad_enabled() else x.square()
        return self.weight * x * torch.rsqrt(sum(squares.split(1, dim=-1)) / x.shape[-1] + self.variance_epsilon)

    monkeypatch.setattr(norms, "_norm_forward", forward)


@pytest.mark.usefixtures("grad_dependent_norm")
def test_a_grad_dependent_norm_stops_the_run(tiny_model, tmp_path):
    with pytest.raises(RunError, match="logprobs differ by up to"):
        trained(local_config(tiny_model("llama"), tmp_path))
    last = read_metrics(tmp_path)[-1]
    assert last["step"] == 1
    assert 0 < last["train/ref_logprob_max_abs_diff"] < 1e-4
    assert not (tmp_path / "model").exists()


@pytest.mark.usefixtures("grad_dependent_norm")
def test_the_check_can_be_made_a_warning(tiny_model, tmp_path, capsys):
    trained(local_config(tiny_model("llama"), tmp_path, dpo={"require_exact_reference": False}))
    assert "Warning: at step 1" in capsys.readouterr().out
    assert (tmp_path / "model").exists()


@pytest.mark.usefixtures("grad_dependent_norm")
def test_a_reference_on_the_training_graph_is_exact_even_so(local_group, tiny_model, capsys):
    assert_exact_first_step(load_policy(local_group, tiny_model("mixtral")))
    assert "runs the training graph, since experts" in capsys.readouterr().out
