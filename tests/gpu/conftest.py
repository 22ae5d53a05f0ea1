import pytest
import torch

from nemo_rl_lite.cluster.local import local_workers
from nemo_rl_lite.config.schema import ClusterConfig
from tests.support.timing import is_real_gpu


def pytest_addoption(parser):
    parser.addoption("--rehearse-on-cpu", action="store_true", help="run tests/gpu on the CPU, to test the tests")


@pytest.fixture
def device(request):
    if request.config.getoption("--rehearse-on-cpu", False):
        return "cpu"
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return "cuda"


@pytest.fixture
def gpu(device):
    if device != "cuda":
        pytest.skip("needs a GPU")
    return torch.device("cuda:0")


def pytest_report_header():
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "none"
    return f"torch {torch.__version__}, GPU: {gpu}"


@pytest.fixture
def report(device, capsys):
    """Prints a measurement, unless no real GPU made it."""

    def show(line):
        if not is_real_gpu(device):
            return
        with capsys.disabled():
            print(f"\n{torch.cuda.get_device_name()}: {line}")

    return show


@pytest.fixture
def cluster(device):
    yield ClusterConfig(launcher="local", gpus_per_node=int(device == "cuda"))
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def group(cluster):
    with local_workers(cluster) as workers:
        yield workers
