import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--rehearse-on-cpu", action="store_true", help="run tests/gpu on the CPU, to test the tests")


@pytest.fixture
def device(request):
    if request.config.getoption("--rehearse-on-cpu", False):
        return "cpu"
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return "cuda"


def pytest_report_header():
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "none"
    return f"torch {torch.__version__}, GPU: {gpu}"
