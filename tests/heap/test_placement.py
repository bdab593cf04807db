"""Where blocks go, and how much is held for them."""

import random

import pytest

import gpuheap
from support import GiB, KiB, MiB


@pytest.mark.parametrize("stitch", [True, False])
def test_freed_memory_serves_a_larger_block_under_the_limit(device, stitch):
    heap = device.heap(limit="1GiB", stitch=stitch)
    heap.alloc(600 * MiB).free()
    assert heap.alloc(700 * MiB).nbytes == 700 * MiB
    assert heap.stats().peak_held_bytes <= 704 * MiB


@pytest.mark.parametrize("block", [32 * MiB, 8 * MiB])
def test_scattered_holes_serve_one_block_and_survivors_stay(device, block):
    heap = device.heap(limit="1GiB")
    blocks = [heap.alloc(block) for _ in range(960 * MiB // block)]
    survivors = {buffer.ptr: buffer for buffer in blocks[::2]}
    for buffer in survivors.values():
        device.fill(buffer, 1)
    del blocks

    large = heap.alloc(400 * MiB)
    device.fill(large, 2)
    device.synchronize()
    assert heap.stats().peak_held_bytes == 960 * MiB
    assert device.holds(large, 2)
    assert all(buffer.ptr == ptr and device.holds(buffer, 1) for ptr, buffer in survivors.items())


def test_stitching_grows_by_the_shortfall_only(heap):
    blocks = [heap.alloc(16 * MiB) for _ in range(6)]
    del blocks[::2]
    with heap.alloc(52 * MiB):
        assert heap.stats().held_bytes == 100 * MiB


def test_plain_segments_do_not_stitch(device):
    heap = device.heap(limit=64 * MiB, stitch=False)
    heap.alloc(64 * MiB).free()
    blocks = [heap.alloc(16 * MiB) for _ in range(4)]
    del blocks[::2]
    assert not heap.stitching
    with pytest.raises(gpuheap.OutOfMemoryError):
        heap.alloc(32 * MiB)


def test_best_fit_takes_the_smallest_hole(heap):
    blocks = [heap.alloc(size * MiB) for size in (20, 2, 6, 2, 10, 2)]
    smallest_hole = blocks[2].ptr
    del blocks[::2]
    assert heap.alloc(5 * MiB).ptr == smallest_hole


def test_free_neighbours_merge(heap):
    blocks = [heap.alloc(3 * MiB) for _ in range(4)]
    first = blocks[0].ptr
    for number in 0, 2, 1:
        blocks[number].free()
    assert heap.alloc(9 * MiB).ptr == first
    assert heap.stats().stitched_allocations == 0


def test_tiny_blocks_are_packed_and_their_slabs_given_back(heap):
    blocks = [heap.alloc(200) for _ in range(8192)]
    assert heap.stats().held_bytes == 2 * MiB
    assert len({buffer.ptr for buffer in blocks}) == 8192
    del blocks
    with heap.alloc(MiB), heap.alloc(MiB):
        assert heap.stats().held_bytes == 2 * MiB


def test_small_survivors_do_not_pin_large_pages(heap):
    heap.alloc(2 * GiB).free()
    pairs = [(heap.alloc(16 * MiB), heap.alloc(512 * KiB)) for _ in range(100)]
    for large, _ in pairs:
        large.free()
    heap.trim()
    assert heap.stats().held_bytes <= 50 * MiB + 16 * MiB


@pytest.mark.parametrize("sizes", [(100 * KiB, 50 * MiB), (50 * MiB, 100 * KiB)])
def test_small_and_large_blocks_reuse_each_others_memory(heap, sizes):
    for size in sizes:
        blocks = [heap.alloc(size) for _ in range(500 * MiB // size)]
        del blocks
    assert heap.stats().peak_held_bytes <= 1.02 * heap.stats().peak_live_bytes


@pytest.mark.parametrize("size", [300, 5000, 700 * KiB, 3 * MiB])
def test_limit_can_be_filled_with_blocks_of_one_size(device, size):
    heap = device.heap(limit=16 * MiB)
    occupied = -(-size // 512) * 512
    blocks = [heap.alloc(size) for _ in range(16 * MiB // occupied)]
    assert heap.stats().held_bytes == 16 * MiB
    assert heap.stats().live_blocks == len(blocks)


@pytest.mark.parametrize("stitch", [True, False])
@pytest.mark.parametrize("align", [1, 256, 512, 4096, 64 * KiB, 2 * MiB])
def test_blocks_are_aligned(device, align, stitch):
    heap = device.heap(stitch=stitch)
    blocks = []
    for size in [1, 700, 4097, 300 * KiB, 3 * MiB + 1, 9 * MiB] * 3:
        blocks += [heap.alloc(size + 256), heap.alloc(size, align=align)]
        assert blocks[-1].ptr % max(align, 256) == 0
        del blocks[0]


@pytest.mark.parametrize("seed", range(8))
def test_fixed_loop_stops_mapping(heap, seed):
    generator = random.Random(seed)
    sizes = [int(2 ** generator.uniform(6, 26)) for _ in range(300)]
    lifetimes = [generator.choice([1, 2, 5, 40, 300]) for _ in sizes]

    def turn():
        live = {}
        for now, (size, lifetime) in enumerate(zip(sizes, lifetimes, strict=True)):
            live.setdefault(now + lifetime, []).append(heap.alloc(size))
            live.pop(now, None)
        return heap.stats().mapping_calls

    calls = [turn() for _ in range(10)]
    assert calls[3] == calls[-1]


@pytest.mark.parametrize("stitch", [True, False])
def test_trim_gives_back_all_but_the_pages_of_live_blocks(device, stitch):
    heap = device.heap(stitch=stitch)
    blocks = [heap.alloc(size) for size in (100, 100 * KiB, 10 * MiB, 20 * MiB, 30 * MiB)]
    kept = blocks[3]
    device.fill(kept, 5)
    del blocks
    heap.trim()
    device.synchronize()
    assert heap.stats().held_bytes == 20 * MiB
    assert device.holds(kept, 5)
    kept.free()
    heap.trim()
    assert heap.stats().held_bytes == 0


@pytest.mark.whole_gpu
def test_driver_agrees_with_the_held_bytes(device, heap):
    before = device.driver.free_bytes()
    blocks = [heap.alloc(100 * MiB) for _ in range(10)]
    del blocks[::2]
    blocks.append(heap.alloc(600 * MiB))
    taken = before - device.driver.free_bytes()
    assert taken == pytest.approx(heap.stats().held_bytes, abs=8 * MiB)
    heap.close()
    assert device.driver.free_bytes() == pytest.approx(before, abs=8 * MiB)


@pytest.mark.whole_gpu
def test_full_device_is_out_of_memory_and_recovers(device, heap):
    other = device.heap()
    with other.alloc(device.driver.free_bytes() - 200 * MiB):
        with pytest.raises(gpuheap.OutOfMemoryError, match="other users of the device"):
            heap.alloc(240 * MiB)
        assert heap.stats().held_bytes == 0
        assert heap.alloc(100 * MiB).ptr
