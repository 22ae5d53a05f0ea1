"""Watches a worker's operators and collectives, below all of our own code."""

from collections import Counter, defaultdict

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nemo_rl_lite.ops.backends import cpu

CALL = cpu.call


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.products, self.reduced, self.others = set(), defaultdict(int), defaultdict(set)
        self.calls, self.scaled_products = Counter(), Counter()

    def note_kernel(self, kernel, *arguments):
        """Ours are called below the dispatcher. Each is noted as the operator that it stands for."""
        tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        if kernel.startswith("matmul"):
            self.note_product(tensors[:2])
        elif kernel.startswith("target_logprobs"):
            self.others["_log_softmax"].add(tensors[0].dtype)
        elif kernel.startswith("adamw"):  # it computes in its moments' dtype
            self.others["_fused_adamw_"].update(tensor.dtype for tensor in tensors[-4:-2])
        CALL(kernel, *arguments)

    def note_product(self, operands):
        # What they hold, since a CPU without bf16 instructions multiplies bf16 values in fp32.
        self.products.update((operand.numel(), torch.equal(operand.bfloat16(), operand)) for operand in operands)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        self.calls[name] += 1
        if name == "_scaled_mm":
            self.scaled_products[args[0].dtype, args[1].dtype] += 1
        elif name in ("mm", "addmm", "addmm_"):
            self.note_product(args[-2:])
        elif "reduce_scatter" in name:
            self.reduced[args[1].dtype] += args[1].numel()
        elif name in ("embedding_dense_backward", "_log_softmax"):
            self.others[name].add(args[0].dtype)
        elif name == "_fused_adamw_":
            self.others[name].update(tensors[0].dtype for tensors in args[:4])
        return func(*args, **(kwargs or {}))


def start_watching(worker):
    worker.watch = Watch().__enter__()
    cpu.call = worker.watch.note_kernel


def stop_watching(worker):
    worker.watch.__exit__(None, None, None)
    cpu.call = CALL
    return worker.watch.products, dict(worker.watch.reduced), dict(worker.watch.others)
