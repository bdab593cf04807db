"""When freeing Numba's arrays waits for the device, and when it returns memory to the driver."""

import importlib.util
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpuheap import _adapters
from support import GiB, MiB

# Its package imports Numba, and the module itself needs none.
_spec = importlib.util.spec_from_file_location(
    "frees", Path(_adapters.__file__).parent / "numba_cuda/frees.py"
)
frees = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(frees)


class Numba:
    """Its queue of frees on a card of 10 GiB, and what the adapter has asked of the heap."""

    memory_capacity, is_disabled, graph_lives = 10 * GiB, False, False

    def __init__(self):
        self.items, self.calls = [], []
        config = SimpleNamespace(CUDA_DEALLOCS_COUNT=10, CUDA_DEALLOCS_RATIO=0.2)
        self.batches, self.freed = frees.FreeBatches(self, config, self, self, self), 0

    def has_graphs(self):
        return self.graph_lives

    def free(self, address):
        self.freed += 1

    def hold_back_frees(self):
        self.calls.append("wait")

    def trim(self):
        self.calls.append("trim")

    def add_item(self, destroy, handle, size):
        self.items.append((destroy, handle, size))
        if len(self.items) > 10 or sum(size for *_, size in self.items) > 2 * GiB:
            self.clear()

    def clear(self):
        while self.items and not self.is_disabled:
            destroy, handle, _ = self.items.pop()
            destroy(handle)

    def use_and_free(self, nbytes, times=1):
        for _ in range(times):
            self.batches.allocated(nbytes)
            self.batches.free(0x1000, nbytes)


@pytest.fixture
def numba():
    return Numba()


def test_loop_that_reuses_its_memory_waits_once_a_batch_and_returns_nothing(numba):
    numba.use_and_free(100 * MiB, times=25)
    assert numba.calls == ["wait", "wait"]


def test_more_than_a_fifth_of_the_card_is_returned_at_once(numba):
    numba.use_and_free(3 * GiB, times=2)
    assert numba.calls == ["trim", "trim"]


@pytest.mark.parametrize(("nbytes", "calls"), [(MiB, []), (GiB, ["trim"])])
def test_clearing_the_queue_returns_what_is_worth_it(numba, nbytes, calls):
    numba.use_and_free(nbytes)
    numba.clear()
    assert numba.calls == calls


def test_nothing_waits_or_is_freed_while_frees_are_deferred(numba):
    numba.is_disabled = True
    numba.use_and_free(3 * GiB, times=25)
    assert (numba.calls, numba.freed) == ([], 0)
    numba.is_disabled = False
    numba.use_and_free(MiB)
    assert numba.freed == 26


def test_clearing_the_queue_just_after_a_batch_still_returns_the_memory(numba):
    numba.use_and_free(100 * MiB, times=11)
    numba.clear()
    assert numba.calls == ["wait", "trim"]


def test_while_a_graph_lives_a_block_is_freed_only_with_the_batch_that_numba_would_make(numba):
    numba.use_and_free(MiB, times=14)
    numba.graph_lives = True
    numba.use_and_free(MiB, times=7)
    assert numba.freed == 14
    numba.use_and_free(MiB)
    assert numba.freed == 22
