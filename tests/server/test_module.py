"""The PyTorch-facing module in a server."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import qfuse

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 4, 3))


@pytest.fixture(scope="module")
def q():
    return qfuse.quantize(network().eval(), torch.randn(2, 3, 16, 16), threads=2)


def test_threads_get_the_same_bits(q):
    batches = [torch.randn(1 + size % 2, 3, size, 40) for size in range(10, 42)]
    expected = [q(batch) for batch in batches]
    with ThreadPoolExecutor(8) as pool:
        assert all(map(torch.equal, pool.map(q, batches * 8), expected * 8))


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_worker_gets_the_same_bits_after_the_parent_ran(q, method):
    # Large enough for PyTorch's own threads, which do not survive a fork, to take on any copy.
    batch = torch.randn(2, 3, 256, 256).transpose(2, 3)
    expected = q(batch)
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert torch.equal(pool.apply_async(q, [batch]).get(300), expected)


def test_an_input_too_large_for_memory_is_refused(q):
    with pytest.raises(qfuse.QfuseError, match="memory"):
        q(torch.zeros(()).expand(2**22, 3, 1024, 1024))
