// The CUDA driver: the device and its memory.

#include <algorithm>
#include <array>

#include "base/error.hpp"
#include "driver/cuda_driver.hpp"

namespace gpuheap {
namespace {

CUmemLocation location_of(int device) {
  CUmemLocation location{};
  location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  location.id = device;
  return location;
}

CUmemAccessDesc full_access(int device) {
  return {location_of(device), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
}

bool supports(CUdevice device, CUdevice_attribute attribute) {
  int value = 0;
  return cuda().cuDeviceGetAttribute(&value, attribute, device) == CUDA_SUCCESS && value != 0;
}

bool has_pages(CUdevice device, const CUmemAllocationProp& kind) {
  std::size_t granularity = 0;
  return cuda().cuMemCreate != nullptr &&
         supports(device, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) &&
         cuda().cuMemGetAllocationGranularity(&granularity, &kind,
                                              CU_MEM_ALLOC_GRANULARITY_MINIMUM) == CUDA_SUCCESS &&
         granularity <= kGranule;
}

}  // namespace

CudaDriver::CudaDriver(int device) : Driver(device), access_{full_access(device)} {
  GPUHEAP_CUDA(cuDeviceGet, &handle_, device);
  page_kind_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  page_kind_.location = location_of(device);
  if (supports(handle_, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)) {
    page_kind_.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  }
  if (supports(handle_, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)) {
    page_kind_.allocFlags.gpuDirectRDMACapable = 1;
  }

  std::array<char, 256> name{};
  GPUHEAP_CUDA(cuDeviceGetName, name.data(), name.size(), handle_);
  info_.name = name.data();
  if (cuda().cuDeviceGetPCIBusId(name.data(), name.size(), handle_) == CUDA_SUCCESS) {
    info_.bus_id = name.data();
  }
  GPUHEAP_CUDA(cuDeviceTotalMem, &info_.total_bytes, handle_);
  info_.virtual_memory = has_pages(handle_, page_kind_);
  info_.queues_fill = true;
}

std::size_t CudaDriver::free_bytes() {
  const CudaScope scope(context());
  std::size_t free = 0;
  std::size_t total = 0;
  GPUHEAP_CUDA(cuMemGetInfo, &free, &total);
  return free;
}

namespace {
std::atomic<AddressHint> address_hint{nullptr};
}  // namespace

void set_address_hint(AddressHint hint) { address_hint = hint; }

Address CudaDriver::reserve(std::size_t size) {
  const CudaScope scope(context());
  CUdeviceptr address = 0;
  if (const AddressHint hint = address_hint;
      hint != nullptr &&
      cuda().cuMemAddressReserve(&address, size, kGranule, hint(size), 0) == CUDA_SUCCESS) {
    return address;
  }
  GPUHEAP_CUDA(cuMemAddressReserve, &address, size, kGranule, 0, 0);
  return address;
}

void CudaDriver::unreserve(Span reservation) {
  const CudaScope scope(context());
  GPUHEAP_CUDA(cuMemAddressFree, reservation.begin, reservation.size());
}

std::optional<Page> CudaDriver::create_page(std::size_t size) {
  const CudaScope scope(context());
  CUmemGenericAllocationHandle handle = 0;
  const CUresult result = cuda().cuMemCreate(&handle, size, &page_kind_, 0);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return std::nullopt;
  check(result, "cuMemCreate");
  return Page{handle, size};
}

void CudaDriver::release_page(Page page) {
  const CudaScope scope(context());
  GPUHEAP_CUDA(cuMemRelease, page.handle);
}

void CudaDriver::map(Address at, std::span<const Page> pages) {
  const CudaScope scope(context());
  const std::lock_guard guard(mappings_mutex_);
  Span mapped{at, at};
  Rollback unmap_all([&] {
    mappings_.erase(mappings_.lower_bound(mapped.begin), mappings_.lower_bound(mapped.end));
    if (mapped.size() > 0) GPUHEAP_CUDA(cuMemUnmap, mapped.begin, mapped.size());
  });
  for (const Page& page : pages) {
    GPUHEAP_CUDA(cuMemMap, mapped.end, page.size, 0, page.handle, 0);
    mappings_[mapped.end] = page.size;
    mapped.end += page.size;
  }
  GPUHEAP_CUDA(cuMemSetAccess, at, mapped.size(), access_.data(), access_.size());
  unmap_all.dismiss();
}

void CudaDriver::unmap(Span pages) {
  const CudaScope scope(context());
  const std::lock_guard guard(mappings_mutex_);
  GPUHEAP_CUDA(cuMemUnmap, pages.begin, pages.size());
  mappings_.erase(mappings_.lower_bound(pages.begin), mappings_.lower_bound(pages.end));
}

void CudaDriver::allow_peer(int peer) {
  const std::lock_guard guard(mappings_mutex_);
  if (std::ranges::any_of(access_, [&](auto& known) { return known.location.id == peer; })) return;
  const CUmemAccessDesc access = full_access(peer);
  // A device that has nothing mapped may never be used, and so must not be given a context.
  for (const auto& [address, size] : mappings_) {
    const CudaScope scope(context());
    GPUHEAP_CUDA(cuMemSetAccess, address, size, &access, 1);
  }
  access_.push_back(access);
}

ExportedPage CudaDriver::export_page(Page page) {
  const CudaScope scope(context());
  ExportedPage exported{.size = page.size};
  GPUHEAP_CUDA(cuMemExportToShareableHandle, &exported.descriptor, page.handle,
               CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
  return exported;
}

Page CudaDriver::import_page(const ExportedPage& page) {
  const CudaScope scope(context());
  CUmemGenericAllocationHandle handle = 0;
  GPUHEAP_CUDA(cuMemImportFromShareableHandle, &handle,
               reinterpret_cast<void*>(static_cast<std::intptr_t>(page.descriptor)),
               CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  return {handle, page.size};
}

std::optional<Address> CudaDriver::allocate_segment(std::size_t size) {
  const CudaScope scope(context());
  CUdeviceptr address = 0;
  const CUresult result = cuda().cuMemAlloc(&address, size);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return std::nullopt;
  check(result, "cuMemAlloc");
  return address;
}

void CudaDriver::free_segment(Span segment) {
  const CudaScope scope(context());
  GPUHEAP_CUDA(cuMemFree, segment.begin);
}

}  // namespace gpuheap
