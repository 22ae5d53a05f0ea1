"""Chooses between a package's GPU kernel and PyTorch. A kernel is checked against PyTorch before its first use."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec

import torch
from torch import Tensor

from nemo_rl_lite.batch import Segment
from nemo_rl_lite.ops.recurrence.tree import Tree
from nemo_rl_lite.utils.errors import summarize

Operator = Callable[[Tree, Sequence[Tensor], bool], Tensor]  # the flag says whether to use the kernel
Ranges = Sequence[tuple[float, float]]  # of each input's values in the check

# Mostly short, so that the states matter.
_SEGMENTS = (Segment(9, None), Segment(70, 0), Segment(2, 1), *[Segment(12, 2)] * 4, Segment(1, None))
_TOLERANCE = 0.1  # relative to a tensor's norm
_checked: dict[object, str | None] = {}


def _output_and_gradients(operator: Operator, tree: Tree, inputs: list[Tensor], use_kernel: bool) -> list[Tensor]:
    output = operator(tree, inputs, use_kernel)
    d_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    gradients = torch.autograd.grad(output, inputs, d_output)
    return [tensor.float() for tensor in (output.detach(), *gradients)]


@torch.enable_grad()
def _check(package: str, operator: Operator, like: Sequence[Tensor], ranges: Ranges) -> str | None:
    """Tries the kernel on a small pack with the layer's widths. Returns why it cannot be used, or None."""
    if find_spec(package) is None:
        return f"{package} is not installed"
    tree = Tree(_SEGMENTS, like[0].device)
    generator = torch.Generator().manual_seed(0)
    inputs = []
    for x, bounds in zip(like, ranges, strict=True):
        noise = torch.empty(tree.starts[-1], *x.shape[1:]).uniform_(*bounds, generator=generator)
        inputs.append(noise.to(x).requires_grad_())
    # This runs inside a forward pass, whose hooks may drop what autograd saves.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        expectations = _output_and_gradients(operator, tree, inputs, use_kernel=False)
        try:
            results = _output_and_gradients(operator, tree, inputs, use_kernel=True)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # an import, a compiler or a size can fail with errors of many types
            return f"{package} failed: {summarize(error)}"
    for result, expected in zip(results, expectations, strict=True):
        is_close = (result - expected).norm() <= _TOLERANCE * expected.norm()  # false for NaN
        if not is_close:
            return f"{package} disagrees with it"
    return None


def _obstacle(package: str, operator: Operator, inputs: Sequence[Tensor], ranges: Ranges) -> str | None:
    if not inputs[0].is_cuda:
        return f"{package} needs a GPU"
    if inputs[0].dtype == torch.float32:  # Triton would round its matmuls to TF32
        return f"{package} is not used in float32"
    key = (package, *((x.shape[1:], x.dtype) for x in inputs))
    if key not in _checked:
        _checked[key] = _check(package, operator, inputs, ranges)
    return _checked[key]


def run_fastest(
    package: str, operator: Operator, tree: Tree, inputs: Sequence[Tensor], ranges: Ranges
) -> tuple[Tensor, str]:
    """Runs the operator with the package's kernel if it can. Returns its output, and which ran and why."""
    obstacle = _obstacle(package, operator, inputs, ranges)
    output = operator(tree, inputs, obstacle is None)
    return output, f"PyTorch, since {obstacle}" if obstacle else package
