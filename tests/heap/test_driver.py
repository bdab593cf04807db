"""What `cpp/driver/driver.hpp` promises, on both drivers."""

import os

import pytest

import gpuheap
from gpuheap import _core
from support import MiB
from support.devices import in_thread
from support.processes import eventually, python

PAGE = 2 * MiB
PER_THREAD = 2


@pytest.fixture
def driver(device):
    return device.driver


@pytest.fixture
def stream(driver):
    stream = driver.create_stream()
    yield stream
    driver.destroy_stream(stream)


def test_page_mapped_twice_shows_the_same_bytes(device, driver):
    pages = [driver.create_page(PAGE), driver.create_page(2 * PAGE)]
    home, view = driver.reserve(3 * PAGE), driver.reserve(3 * PAGE)
    assert home % PAGE == view % PAGE == 0
    driver.map(home, pages)
    driver.map(view, pages[::-1])
    device.fill_at(home, PAGE, 1)
    device.fill_at(home + PAGE, 2 * PAGE, 2)
    device.synchronize()
    assert device.read(view + 2 * PAGE - 1, 2) == b"\2\1"

    driver.unmap(home, 3 * PAGE)
    driver.allow_peer(driver.device)
    assert device.read(view, 1) == b"\2"
    driver.unmap(view, 3 * PAGE)
    for page in pages:
        driver.release_page(page)
    for address in home, view:
        driver.unreserve(address, 3 * PAGE)


def test_failed_mapping_maps_nothing(driver):
    page, address = driver.create_page(PAGE), driver.reserve(2 * PAGE)
    driver.map(address + PAGE, [page])
    with pytest.raises(gpuheap.Error):
        driver.map(address, [page, page])
    driver.map(address, [page])
    driver.unmap(address, 2 * PAGE)
    driver.release_page(page)
    driver.unreserve(address, 2 * PAGE)


def test_sizes_are_whole_granules(driver):
    with pytest.raises(gpuheap.Error):
        driver.create_page(PAGE + 4096)


def test_full_device_is_an_answer_and_no_error(driver):
    too_much = (driver.total_bytes // PAGE + 1) * PAGE
    assert driver.create_page(too_much) is None
    assert driver.allocate_segment(too_much) is None


@pytest.mark.whole_gpu
def test_pages_and_segments_count_against_the_device(driver):
    before = driver.free_bytes()
    page, segment = driver.create_page(64 * MiB), driver.allocate_segment(32 * MiB)
    assert before - driver.free_bytes() == pytest.approx(96 * MiB, abs=2 * PAGE)
    driver.release_page(page)
    driver.free_segment(segment, 32 * MiB)
    assert driver.free_bytes() == pytest.approx(before, abs=2 * PAGE)


def test_exported_page_can_be_imported(device, driver):
    page, address = driver.create_page(PAGE), driver.reserve(2 * PAGE)
    descriptor, offset = driver.export_page(page)
    twin = driver.import_page(descriptor, offset, PAGE)
    os.close(descriptor)
    driver.map(address, [page, twin])
    device.fill_at(address, PAGE, 7)
    device.synchronize()
    assert device.read(address + PAGE, 2) == b"\7\7"
    driver.unmap(address, 2 * PAGE)
    driver.release_page(twin)
    driver.release_page(page)
    driver.unreserve(address, 2 * PAGE)


def test_stream_runs_its_work_in_order(device, stream):
    order = []
    for number in range(50):
        device.call(stream, lambda number=number: order.append(number))
    device.synchronize(stream)
    assert order == list(range(50))


def test_fence_passes_when_the_work_before_it_is_done(device, driver, stream):
    first = device.latch(stream)
    fence = driver.fence(stream)
    second = device.latch(stream)
    assert not fence.passed()
    first.release()
    eventually(fence.passed)
    assert not driver.idle(stream)
    second.release()
    device.synchronize(stream)
    assert driver.idle(stream)


def test_device_fence_covers_a_destroyed_stream(device, driver):
    stream = driver.create_stream()
    latch = device.latch(stream)
    driver.destroy_stream(stream)
    fence = driver.fence_device()
    assert not fence.passed()
    latch.release()
    eventually(fence.passed)


def test_stream_ids_are_never_reused(driver):
    ids = set()
    for _ in range(20):
        stream = driver.create_stream()
        ids.add(driver.stream_id(stream))
        driver.destroy_stream(stream)
    assert len(ids) == 20


def test_per_thread_stream_is_another_in_each_thread(driver):
    mine = driver.stream_id(PER_THREAD)
    assert driver.stream_id(PER_THREAD) == mine != driver.stream_id(0)
    assert in_thread(lambda: driver.stream_id(PER_THREAD)).result() != mine


def test_capture_is_seen_and_survives_every_other_call(device, driver, stream):
    assert driver.capture_id(stream) == 0
    device.begin_capture(stream)
    assert driver.capture_id(stream) != 0
    watch = driver.watch_capture(stream)
    assert driver.fence(stream) is None
    assert not driver.idle(stream)
    eventually(driver.fence(0).passed)
    driver.release_page(driver.create_page(PAGE))
    assert watch.capturing()

    destroy_graph = device.end_capture(stream)
    assert not watch.capturing()
    assert watch.graph_alive()
    destroy_graph()
    eventually(lambda: not watch.graph_alive())


@pytest.mark.parametrize("call", ["fence_device()", "stream_id(stream)"])
def test_two_calls_invalidate_a_capture(device, call):
    result = python(
        """
        import contextlib, sys, gpuheap
        from support import devices
        device = {"host": devices.HostDevice, "cuda": devices.CudaDevice}[sys.argv[1]]()
        stream = device.driver.create_stream()
        device.begin_capture(stream)
        with contextlib.suppress(gpuheap.Error):
            eval("device.driver." + sys.argv[2])
        print("ending")
        device.end_capture(stream)
        """,
        device.name,
        call,
    )
    assert (result.stdout, result.returncode) == ("ending\n", 1)


def test_unmapped_address_faults(device):
    result = python(
        """
        import sys
        from support import devices
        device = {"host": devices.HostDevice, "cuda": devices.CudaDevice}[sys.argv[1]]()
        page, address = device.driver.create_page(2 << 20), device.driver.reserve(2 << 20)
        device.driver.map(address, [page])
        print(len(device.read(address, 1)), flush=True)
        device.driver.unmap(address, 2 << 20)
        print(len(device.read(address, 1)), flush=True)
        """,
        device.name,
    )
    assert result.stdout == "1\n"
    assert result.returncode != 0


def test_missing_device_is_named(device):
    with pytest.raises(gpuheap.InvalidArgumentError, match="no device 99"):
        _core.open_driver(device.name, 99)


def test_host_driver_refuses_a_destroyed_stream(host):
    stream = host.driver.create_stream()
    host.driver.destroy_stream(stream)
    with pytest.raises(gpuheap.InvalidArgumentError, match="destroyed"):
        host.driver.fence(stream)
