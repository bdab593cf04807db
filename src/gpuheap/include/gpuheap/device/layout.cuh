#pragma once

// Where everything is. Records grow down from the handle and slabs grow up, so an arena grows with
// no change to its handle, and every address follows from the handle without a load:
//
//   ... | Group 1 | Group 0 | Control | slab 0 | slab 1 | ...
//                           ^ handle

#include "size_classes.cuh"

namespace gpuheap::device {

// A slab's class, how many of its slots are spoken for, and its pins. A thread adds first and takes
// back what was too much, so for a moment the count may exceed the slots. A pin is a free under
// way, and takes no slot. With no count and no pin anyone may change the class; otherwise nobody.
struct State {
  static constexpr u32 kCountBits = 24;
  static constexpr u64 kPin = u64{1} << 32;

  GPUHEAP_INLINE static State of(u32 size_class, u32 count) {
    return {size_class << kCountBits | count};
  }
  [[nodiscard]] GPUHEAP_INLINE u32 size_class() const {
    return static_cast<u32>(word) >> kCountBits;
  }
  [[nodiscard]] GPUHEAP_INLINE u32 count() const {
    return static_cast<u32>(word) % (1U << kCountBits);
  }
  [[nodiscard]] GPUHEAP_INLINE bool pinned() const { return word >= kPin; }
  [[nodiscard]] GPUHEAP_INLINE bool empty() const { return count() == 0 && !pinned(); }

  u64 word;
};

// NOLINTBEGIN(modernize-avoid-c-arrays): NVRTC has no std::array.
struct alignas(32) SlabRecord {
  u64 state;
  u64 run_bytes;              // The size of the block, if this is the head of a run.
  u64 live[kMostSlots / 64];  // A bit a slot. It is set after the count rises, cleared before.
  u8 slack[kSlackInRecord];
};

constexpr u32 kGroupSlabs = 64;
constexpr u32 kLists = kWholeSlab + 1;

// See index.cuh for the lists. Group `n` also houses the summaries of shard `n`, if there is one.
struct alignas(128) Group {
  u64 lists[kLists];
  u64 summaries[kLists];
  SlabRecord records[kGroupSlabs];
};
// NOLINTEND(modernize-avoid-c-arrays)

// The counters have a sector of the cache to themselves.
struct alignas(32) Counters {
  u64 failed_mallocs;
  u64 double_frees;
  u64 invalid_frees;
  u64 last_bad_free;
};

struct alignas(128) Control {
  u32 slabs;  // Every call reads these two, which change only between launches.
  u32 shards;
  Counters counters;
};

struct Layout {
  [[nodiscard]] GPUHEAP_INLINE Control& control() const {
    return *reinterpret_cast<Control*>(handle);
  }

  [[nodiscard]] GPUHEAP_INLINE Group& group(u32 number) const {
    return *reinterpret_cast<Group*>(handle - (number + 1) * u64{sizeof(Group)});
  }

  [[nodiscard]] GPUHEAP_INLINE SlabRecord& record(u32 slab) const {
    return group(slab / kGroupSlabs).records[slab % kGroupSlabs];
  }

  [[nodiscard]] GPUHEAP_INLINE u64 address(u32 slab) const {
    return handle + sizeof(Control) + u64{slab} * kSlabBytes;
  }

  // One byte, or two for slots above `kLargestStepped`. Blocks of `kExactly16` have none.
  [[nodiscard]] GPUHEAP_INLINE u8* slack(u32 slab, Shape shape, u32 slot) const {
    if (shape.slots > kSlackInRecord) {
      return reinterpret_cast<u8*>(address(slab) + shape.slots * shape.slot_bytes + slot);
    }
    return &record(slab).slack[shape.slot_bytes > kLargestStepped ? 2 * slot : slot];
  }

  u64 handle;
};

GPUHEAP_INLINE u64 slabs_for(u64 nbytes) { return (nbytes - 1) / kSlabBytes + 1; }

}  // namespace gpuheap::device
