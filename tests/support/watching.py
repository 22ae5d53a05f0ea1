"""Watches a worker's operators and collectives, below all of our own code."""

from collections import Counter, defaultdict

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.products, self.reduced, self.others = set(), defaultdict(int), defaultdict(set)
        self.calls, self.scaled_products = Counter(), Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        self.calls[name] += 1
        if name == "_scaled_mm":
            self.scaled_products[args[0].dtype, args[1].dtype] += 1
        elif name in ("mm", "addmm", "addmm_"):
            # What the operands hold, since a CPU without bf16 instructions multiplies bf16 values in fp32.
            self.products.update((operand.numel(), torch.equal(operand.bfloat16(), operand)) for operand in args[-2:])
        elif "reduce_scatter" in name:
            self.reduced[args[1].dtype] += args[1].numel()
        elif name in ("embedding_dense_backward", "_log_softmax"):
            self.others[name].add(args[0].dtype)
        elif name == "_fused_adamw_":
            self.others[name].update(tensors[0].dtype for tensors in args[:4])
        return func(*args, **(kwargs or {}))


def start_watching(worker):
    worker.watch = Watch().__enter__()


def stop_watching(worker):
    worker.watch.__exit__(None, None, None)
    return worker.watch.products, dict(worker.watch.reduced), dict(worker.watch.others)
