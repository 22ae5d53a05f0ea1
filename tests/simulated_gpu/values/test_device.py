"""The simulated GPU notices what a real one would refuse or get wrong."""

import pytest
import torch


def test_devices_do_not_mix_and_new_memory_is_nan():
    assert torch.empty(100, device="cuda").isnan().all()
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)


@pytest.mark.parametrize(
    ("act", "waits"),
    [
        (lambda x: x.sum().item(), True),
        (lambda x: x.cpu(), True),
        (lambda x: x[x > 0], True),
        (lambda x: x[torch.tensor([0])], True),
        (lambda x: torch.ones(2).cuda(), True),
        (lambda x: torch.ones(2).to("cuda", non_blocking=True), False),
        (lambda x: (x @ x.T).softmax(1), False),
    ],
)
def test_host_waits_are_counted(ledger, act, waits):
    act(torch.ones(3, 3, device="cuda"))
    assert bool(ledger.waits) == waits


@pytest.mark.parametrize("is_ordered", [False, True])
def test_a_read_of_another_streams_write_is_a_hazard_unless_it_waits(ledger, is_ordered):
    x, side = torch.ones(8, device="cuda"), torch.cuda.Stream()
    if is_ordered:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()
    assert bool(ledger.hazards) != is_ordered
    torch.cuda.synchronize()
    ledger.reset()


@pytest.mark.parametrize("is_recorded", [False, True])
def test_reusing_memory_that_another_stream_reads_is_a_hazard_unless_it_was_recorded(ledger, is_recorded):
    x, side = torch.ones(8, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()
    if is_recorded:
        x.record_stream(side)
    del x
    torch.zeros(8, device="cuda")
    assert bool(ledger.hazards) != is_recorded
    torch.cuda.synchronize()
    ledger.reset()


def test_memory_is_counted_with_its_peak():
    before = torch.cuda.memory_allocated()
    kept = torch.empty(1024, device="cuda")
    torch.empty(4096, device="cuda")
    assert torch.cuda.memory_allocated() - before == kept.nbytes
    assert torch.cuda.max_memory_allocated() - before == 5 * kept.nbytes


def test_a_kernels_time_is_the_longest_of_its_bytes_its_operations_and_a_launch(ledger):
    matrix = torch.ones(2048, 2048, device="cuda")

    def seconds(act):
        before = ledger.seconds
        act()
        return ledger.seconds - before

    assert seconds(lambda: matrix + matrix) == pytest.approx(3 * matrix.nbytes / 2.7e12)
    assert seconds(lambda: matrix @ matrix) == pytest.approx(2 * 2048**3 / 50e12)
    assert seconds(lambda: matrix[0] + 1) == pytest.approx(2e-6)
