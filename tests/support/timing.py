import time

import torch


def microseconds(device, function):
    """The best of five rounds, the first of which warms up. It includes the host's time where that is the limit."""
    calls, wait = (50, torch.cuda.synchronize) if device == "cuda" else (1, torch.cpu.synchronize)
    rounds = []
    for _ in range(5):
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            function()
        wait()
        rounds.append(time.perf_counter() - start)
    return min(rounds) / calls * 1e6
