/* A libcuda with three devices and no memory, of which the first two are peers, or all three if
 * MOCK_ALL_PEERS is set. It remembers which device may use which mapped page, and prints the copies
 * between devices. mock_driver.py defines every other call to do nothing, and to return
 * `mockStatus`. */

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { kDevices = 3, kMostPages = 4096, kDeviceMemory = 2, kNotInitialised = 3 };

struct Access {
  int kind, device, flags;
};

struct PeerCopy {
  struct End {
    size_t x, y, z, level;
    int type;
    void* host;
    uint64_t address;
    void *array, *context;
    size_t pitch, height;
  } from, to;
  size_t width, height, depth;
};

static struct Page {
  uint64_t begin, end;
  unsigned devices;
} pages[kMostPages];
static int page_count;
static int initialised;
static int has_context[kDevices];
static uint64_t next_address = 1ULL << 40;
static uintptr_t last_stream = 2;

int mockStatus;

int mockMayUse(int device, uint64_t address) {
  for (int i = page_count; i-- > 0;) {
    if (pages[i].begin <= address && address < pages[i].end) return pages[i].devices >> device & 1;
  }
  return 0;
}

/* Whether `cudaMemcpyAsync` can take this end of a copy, by the table in PyTorch's allocator. */
int mockMayCopy(int device, uint64_t address) {
  for (int i = 0; i < page_count; ++i) {
    if (pages[i].begin <= address && address < pages[i].end) return mockMayUse(device, address);
  }
  return 1;
}

int cuInit(void) {
  initialised = 1;
  return mockStatus;
}

int cuMemMap(uint64_t address, size_t size) {
  if (page_count == kMostPages) return 1;
  pages[page_count++] = (struct Page){address, address + size, 0};
  return 0;
}

int cuMemSetAccess(uint64_t address, size_t size, const struct Access* access, size_t count) {
  for (int i = 0; i < page_count; ++i) {
    if (pages[i].begin < address || address + size < pages[i].end) continue;
    for (size_t k = 0; k < count; ++k) pages[i].devices |= 1U << access[k].device;
  }
  return 0;
}

int cuMemAddressReserve(uint64_t* address, size_t size) {
  *address = next_address;
  next_address += size;
  return 0;
}

int cuMemAlloc_v2(uint64_t* address, size_t size) {
  cuMemAddressReserve(address, size);
  return mockStatus;
}

int cuDevicePrimaryCtxRetain(void** context, int device) {
  *context = &has_context[device];
  has_context[device] = 1;
  return 0;
}

static int device_of(const void* context) { return (const int*)context - has_context; }

int cuMemcpyPeerAsync(uint64_t to, void* to_context, uint64_t from, void* from_context, size_t size,
                      uintptr_t stream) {
  printf("%lu@%d <- %lu@%d, %zu on %lu\n", to, device_of(to_context), from, device_of(from_context),
         size, stream);
  return 0;
}

int cuMemcpy3DPeerAsync(const struct PeerCopy* copy, uintptr_t stream) {
  const struct End* ends[] = {&copy->from, &copy->to};
  for (int i = 0; i < 2; ++i) {
    const struct End* end = ends[i];
    if (end->type != kDeviceMemory || end->x || end->y || end->z || end->level ||
        end->pitch < copy->width || end->height < copy->height || copy->depth != 1) {
      return 1;
    }
  }
  printf("%lu@%d by %zu <- %lu@%d by %zu, %zux%zu on %lu\n", copy->to.address,
         device_of(copy->to.context), copy->to.pitch, copy->from.address,
         device_of(copy->from.context), copy->from.pitch, copy->width, copy->height, stream);
  return 0;
}

#define ANSWER(place, value) \
  *(place) = (value);        \
  return 0

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0;
  ANSWER(active, has_context[device]);
}
int cuDeviceCanAccessPeer(int* can, int reader, int owner) {
  ANSWER(can, getenv("MOCK_ALL_PEERS") ? reader != owner : reader + owner == 1);
}
int cuDriverGetVersion(int* version) { ANSWER(version, 13000); }
int cuDeviceGetCount(int* count) {
  if (!initialised) return kNotInitialised;
  ANSWER(count, kDevices);
}
int cuDeviceGet(int* device, int number) { ANSWER(device, number); }
int cuDeviceGetAttribute(int* supported) { ANSWER(supported, 1); }
int cuDeviceTotalMem_v2(size_t* bytes) { ANSWER(bytes, 1ULL << 33); }
int cuMemGetAllocationGranularity(size_t* bytes) { ANSWER(bytes, 2 << 20); }
int cuCtxGetCurrent(void** context) { ANSWER(context, NULL); }
int cuCtxPushCurrent_v2(void) { return 0; }

int cuStreamCreate(uintptr_t* stream) {
  *stream = ++last_stream;
  return mockStatus;
}

int cuMemHostAlloc(void** memory, size_t size) {
  *memory = aligned_alloc(2 << 20, size);
  return mockStatus;
}
