import time

import torch

from tests import simulated_gpu


def is_real_gpu(device):
    """Only there are full sizes quick, and times worth repeating."""
    return torch.device(device).type == "cuda" and not simulated_gpu.MODE


def microseconds(device, function):
    """The best of five rounds, the first of which warms up. It includes the host's time where that is the limit."""
    calls, wait = (50, torch.cuda.synchronize) if is_real_gpu(device) else (1, torch.cpu.synchronize)
    rounds = []
    for _ in range(5):
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            function()
        wait()
        rounds.append(time.perf_counter() - start)
    return min(rounds) / calls * 1e6
