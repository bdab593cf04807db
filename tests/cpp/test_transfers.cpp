// The threads behind copies and subscribers, for the sanitizers, and what Python cannot reach.

#include <fstream>
#include <random>

#include "gpuheap/gpuheap.h"
#include "pinned/pinned_heap.hpp"
#include "support.hpp"
#include "transfer/cores.hpp"
#include "transfer/transfers.hpp"

namespace gpuheap::testing {
namespace {

using Bytes = std::vector<std::uint8_t>;

Bytes counting_from(std::uint8_t first, std::size_t nbytes) {
  Bytes bytes(nbytes);
  for (std::size_t i = 0; i < nbytes; i += 251) bytes[i] = first++;
  return bytes;
}

void in_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int number = 0; number < count; ++number) threads.emplace_back(body, number);
}

void round_trip_in_c(std::uint8_t mark, std::size_t nbytes) {
  const gpuheapMemoryData own_stream{1};
  const Bytes sent = counting_from(mark, nbytes);
  Bytes received(nbytes);
  void* block = nullptr;
  CHECK(gpuheapAlloc(&block, nbytes) == GPUHEAP_SUCCESS);
  CHECK(gpuheapMemsetEx(block, 0xFF, nbytes, nullptr, &own_stream) == GPUHEAP_SUCCESS);
  CHECK(gpuheapMemcpyHostToDeviceAsyncEx(block, sent.data(), nbytes, nullptr, &own_stream) == 0);
  CHECK(gpuheapMemcpyDeviceToHostEx(received.data(), block, nbytes, nullptr, &own_stream) == 0);
  CHECK(gpuheapFree(block) == GPUHEAP_SUCCESS);
  CHECK(sent == received);
}

TEST_CASE("threads share the staging memory and the copy threads") {
  choose_default_driver(DriverKind::Host);
  in_threads(4, [](int number) {
    for (const std::size_t nbytes : {100 * KiB, 700 * KiB, 5 * MiB}) {
      round_trip_in_c(number, nbytes + number);
    }
  });
  CHECK(runtime().staging_heap(DriverKind::Host).stats().live_blocks == 0);
}

TEST_CASE("subscribers that make every call come and go while threads allocate") {
  choose_default_driver(DriverKind::Host);
  const auto callback = [](const gpuheapEvent* event, void* count) {
    CHECK(event->nbytes == 1000);
    if (event->kind == GPUHEAP_EVENT_ALLOC) round_trip_in_c(1, 300);
    ++*static_cast<std::atomic<int>*>(count);
  };
  in_threads(4, [&](int number) {
    for (int turn = 0; turn < 20; ++turn) {
      // On the heap, so that a call after the end of the subscription is seen.
      const auto count = std::make_unique<std::atomic<int>>(0);
      gpuheapSubscription subscription = 0;
      CHECK(gpuheapSubscribe(&subscription, callback, count.get()) == GPUHEAP_SUCCESS);
      round_trip_in_c(number, 1000);
      CHECK(gpuheapUnsubscribe(subscription) == GPUHEAP_SUCCESS);
      CHECK(*count >= 5);
    }
  });
}

TEST_CASE("pinned blocks keep their content among threads, transfers and trims") {
  HostDriver& driver = new_device();
  const auto heap = runtime().create_heap(driver, {});
  PinnedHeap& pinned = runtime().pinned_heap(DriverKind::Host);
  in_threads(4, [&](int number) {
    std::mt19937 random(number);
    const OwnedStream stream(*heap);
    const StreamRef on = number == 0 ? StreamRef{} : stream.ref();
    for (int turn = 0; turn < 50; ++turn) {
      const std::size_t nbytes = 1 + random() % (std::size_t{64} << random() % 16);
      const Content source{pinned.allocate(nbytes), nbytes, static_cast<std::uint8_t>(random())};
      const Address block = heap->allocate({nbytes, on});
      std::fill_n(static_cast<std::uint8_t*>(pointer_to(source.address)), nbytes, source.mark);
      upload({driver, {block, nbytes}}, source.address, on.handle);
      CHECK(pinned.free(source.address));
      queue(driver, on, [=] { CHECK(Content{block, nbytes, source.mark}.intact()); });
      heap->free(block);
      if (turn % 10 == 0) pinned.trim();
    }
  });
  wait_for_all_streams(driver);
  pinned.trim();
  CHECK(pinned.stats().held_bytes == 0);
}

TEST_CASE("a download whose wait fails does not return while the stream may still write") {
  HostDriver& driver = new_device();
  const auto heap = runtime().create_heap(driver, {});
  const DeviceRows block{driver, {heap->allocate({KiB}), KiB}};
  PinnedHeap& pinned = runtime().pinned_heap(DriverKind::Host);
  const Address destination = pinned.allocate(KiB, &driver);
  Latch latch(driver, {});
  constexpr long kTheWait = 3;  // After asking about a capture, and the copy.
  driver.fail_call(kTheWait);
  auto downloading =
      std::async(std::launch::async, [&] { download(destination, block, kDefaultStream); });
  CHECK(still_waiting(downloading));
  latch.release();
  CHECK_THROWS_AS(downloading.get(), Error);
  wait_for_all_streams(driver);
  pinned.free(destination);
}

TEST_CASE("a pinned block stays guarded when one of its fences cannot be asked") {
  HostDriver& driver = new_device();
  const auto heap = runtime().create_heap(driver, {});
  const OwnedStream stream(*heap);
  PinnedHeap& pinned = runtime().pinned_heap(DriverKind::Host);
  const Address block = pinned.allocate(KiB, &driver);
  const auto keep = [&] { pinned.keep_for(block, driver, stream.ref().handle); };
  keep();
  Latch latch(driver, stream.ref());
  for (int pending = 0; pending < 6; ++pending) keep();
  // The eighth fence starts a sweep. That drops the first, keeps the second, and fails at the
  // third.
  driver.fail_call(5);
  CHECK_THROWS_AS(keep(), Error);
  pinned.free(block);

  pinned.trim();
  CHECK(pinned.locate(block).kind == Location::Kind::Unused);
  latch.release();
  wait_for_all_streams(driver);
  pinned.trim();
  CHECK(pinned.locate(block).kind == Location::Kind::Elsewhere);
}

TEST_CASE("the quota is the smallest of the control groups above the process") {
  const auto root = std::filesystem::temp_directory_path() / ("groups" + std::to_string(getpid()));
  const auto write = [&](const std::string& name, const char* text) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  };
  const auto quota = [&](const char* membership) {
    write("membership", membership);
    return quota_in_cores(root / "membership", root).value_or(-1);
  };
  write("pod/cpu.max", "250000 100000\n");
  write("pod/job/cpu.max", "max 100000\n");
  write("cpu,cpuacct/cpu.cfs_quota_us", "400000\n");
  write("cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  CHECK(quota("0::/pod/job\n") == 2.5);
  CHECK(quota("0::/\n") == -1);
  CHECK(quota("5:memory:/a\n3:cpu,cpuacct:/not/in/the/container\n") == 4);
  std::filesystem::remove_all(root);
}

}  // namespace
}  // namespace gpuheap::testing
