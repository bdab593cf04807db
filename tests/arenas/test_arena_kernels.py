"""malloc and free in kernels, and what the host learns of them."""

import numpy as np
import pytest

import gpuheap
from support import KiB, MiB
from support.kernels import launcher

SIZES = [1, 15, 16, 17, 240, 255, 256, 400, 4096, 4097, 21841, 64 * KiB, 64 * KiB + 1, 5 * MiB + 3]


@pytest.fixture
def launch(device):
    return launcher(device.name)


@pytest.fixture
def arena(heap):
    with heap.arena("32MiB") as arena:
        yield arena
        arena.validate()


def assert_apart(arena):
    blocks = arena.blocks()
    assert (blocks["ptr"] % 16 == 0).all()
    assert (blocks["ptr"][:-1] + blocks["nbytes"][:-1] <= blocks["ptr"][1:]).all()


def fill(launch, arena, nbytes):
    pointers = launch("allocate", arena, np.full(arena.stats().held_bytes // nbytes, nbytes))
    return pointers[pointers != 0]


def test_blocks_of_every_size_outlive_their_kernel(launch, arena):
    sizes = SIZES * 3
    pointers = launch("allocate", arena, sizes)

    assert arena.blocks().tolist() == sorted(zip(pointers.tolist(), sizes, strict=True))
    assert_apart(arena)
    assert arena.stats() == (sum(sizes), len(sizes), 32 * MiB, 0, 0, 0)
    last_bytes = pointers + np.array(sizes, np.uint64) - 1
    assert launch("read_byte", arena, last_bytes).tolist() == list(range(len(sizes)))

    launch("release", arena, pointers[::-1])
    assert arena.stats() == (0, 0, 32 * MiB, 0, 0, 0)
    assert len(arena.blocks()) == 0


def test_zero_bytes_and_null_are_no_failures(launch, arena):
    assert launch("allocate", arena, [0]) == [0]
    launch("release", arena, [0])
    assert arena.stats() == (0, 0, 32 * MiB, 0, 0, 0)


def test_sizes_that_cannot_fit_give_null_and_are_counted(launch, arena):
    assert not launch("allocate", arena, [32 * MiB, 2**32 + 16, 2**48, 2**63, 2**64 - 1]).any()
    assert arena.stats().failed_mallocs == 5


@pytest.mark.parametrize("nbytes", [16, 32, 256, 4096, 64 * KiB, 256 * KiB])
def test_one_size_fills_the_arena(launch, heap, nbytes):
    arena = heap.arena(6 * MiB if nbytes < 256 else 32 * MiB)
    held, pointers = arena.stats().held_bytes, fill(launch, arena, nbytes)

    assert len(pointers) * nbytes >= 0.945 * held
    assert arena.stats().failed_mallocs == held // nbytes - len(pointers) > 0
    assert launch("allocate", arena, [nbytes]) == [0]
    assert_apart(arena)
    arena.validate()


@pytest.mark.parametrize("nbytes", [48, 4096, 128 * KiB])
@pytest.mark.parametrize("share", [0.01, 0.5, 0.99])
def test_freed_slots_are_all_found_again(launch, arena, nbytes, share):
    pointers = np.random.default_rng(0).permutation(fill(launch, arena, nbytes))
    freed = pointers[: int(share * len(pointers))]
    launch("release", arena, freed)

    again = launch("allocate", arena, np.full(len(freed), nbytes))
    assert np.array_equal(np.sort(again), np.sort(freed))


def test_emptied_memory_serves_any_other_size(launch, arena):
    for nbytes in 64, 31 * MiB, 2048, 512 * KiB, 64:
        pointers = fill(launch, arena, nbytes)
        assert len(pointers) * nbytes >= 0.95 * 32 * MiB
        launch("release", arena, pointers)


def test_a_few_small_blocks_leave_room_for_a_large_one(launch, heap):
    arena = heap.arena("512MiB")
    assert launch("allocate", arena, 16 + np.arange(4096) % 1000).all()
    assert launch("allocate", arena, [440 * MiB]).all()


@pytest.mark.parametrize("nbytes", [16, 4096])
def test_churn_in_a_nearly_full_arena_gets_no_null(launch, heap, nbytes):
    arena = heap.arena(2 * MiB if nbytes == 16 else 32 * MiB)
    pointers = np.random.default_rng(0).permutation(fill(launch, arena, nbytes))
    launch("release", arena, pointers[::10])

    assert not launch("churn", arena, np.full(len(pointers[::10]), nbytes)).any()
    arena.validate()


def test_divergent_threads_use_two_arenas_at_once(launch, heap):
    arenas = heap.arena("256MiB"), heap.arena("256MiB")
    assert not launch("diverge", arenas[0], np.full(20000, arenas[1].handle)).any()
    for arena in arenas:
        assert arena.stats() == (0, 0, 256 * MiB, 0, 0, 0)
        arena.validate()


@pytest.mark.parametrize("nbytes", [16, 400, 3 * MiB])
def test_double_frees_are_reported_once_and_harm_nothing(launch, arena, nbytes):
    freed, kept = launch("allocate", arena, [nbytes] * 2).tolist()
    launch("release", arena, [freed] * 100)

    assert arena.stats().double_frees == 99
    with pytest.raises(gpuheap.InvalidArgumentError, match=f"99 double and 0 invalid.*{freed:#x}"):
        arena.check()
    arena.check()
    assert arena.blocks().tolist() == [(kept, nbytes)]


def test_invalid_frees_are_reported_and_harm_nothing(launch, heap, arena):
    other = heap.arena("2MiB")
    small, large = launch("allocate", arena, [400, MiB]).tolist()
    before = arena.blocks()
    wrong = [small + 1, small + 16, large + 16, large + 64 * KiB, large - 64 * KiB, large + MiB]
    wrong += [8, 2**64 - 16, arena.handle, other.malloc(400)]
    launch("release", arena, wrong)

    with pytest.raises(gpuheap.InvalidArgumentError, match=f"0 double and {len(wrong)} invalid"):
        arena.check()
    assert np.array_equal(arena.blocks(), before)
    assert other.stats().live_blocks == 1


@pytest.mark.parametrize("end", ["close", "reset"])
def test_bad_frees_that_nobody_checked_for_end_in_a_warning(launch, heap, end):
    arena = heap.arena("2MiB")
    launch("release", arena, [8])
    with pytest.warns(RuntimeWarning, match="1 invalid frees, the last of 0x8"):
        getattr(arena, end)()


def test_growth_keeps_blocks_and_handle(launch, heap):
    arena = heap.arena("2MiB")
    handle, old = arena.handle, fill(launch, arena, 4096)
    marks = launch("read_byte", arena, old)

    arena.grow("300MiB")  # Enough for more pages of records, and more shards.
    new = fill(launch, arena, 4096)
    assert len(new) * 4096 == 300 * MiB
    assert arena.handle == handle
    assert np.array_equal(launch("read_byte", arena, old), marks)
    assert_apart(arena)
    arena.validate()


def test_kernels_keep_out_of_trimmed_memory_until_it_is_grown_again(launch, heap, arena):
    pointers = np.sort(fill(launch, arena, 4096))
    kept = pointers[[2000, 6000]]
    marks = launch("read_byte", arena, kept)
    launch("release", arena, np.setdiff1d(pointers, kept))

    assert arena.trim() == 26 * MiB
    assert heap.stats().held_bytes == arena.stats().held_bytes == 6 * MiB
    assert launch("allocate", arena, [3 * MiB]) == [0]
    fewer = fill(launch, arena, 4096)
    arena.validate()

    arena.grow("26MiB")
    assert len(kept) + len(fewer) + len(fill(launch, arena, 4096)) == len(pointers)
    assert np.array_equal(launch("read_byte", arena, kept), marks)


def test_reset_frees_everything(launch, arena):
    slots = len(fill(launch, arena, 256))
    arena.reset()
    assert arena.stats() == (0, 0, 32 * MiB, 0, 0, 0)
    assert len(fill(launch, arena, 256)) == slots


def test_host_and_kernels_free_each_others_blocks(launch, arena):
    arena.free(launch("allocate", arena, SIZES))
    launch("release", arena, [arena.malloc(nbytes) for nbytes in SIZES])
    assert arena.stats() == (0, 0, 32 * MiB, 0, 0, 0)
