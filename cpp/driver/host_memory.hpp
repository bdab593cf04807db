#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "driver/driver.hpp"

namespace gpuheap {

// A device's memory, made of the process's own. A page is a piece of a sparse memory file, so it
// costs nothing until it is touched and can be mapped twice. Whatever CUDA refuses or faults on,
// this refuses or faults on too.
class HostMemory {
 public:
  static constexpr std::size_t kUsualCapacity = 80 * GiB;

  explicit HostMemory(std::size_t capacity) : capacity_(capacity) {}
  void resize(std::size_t capacity);

  // From now on, a fork gets a copy of what is mapped. The price is that a page's mappings no
  // longer share their content, which no block notices, since it has one address for life.
  static void keep_pages_private();

  struct Inventory {
    std::size_t pages = 0;
    std::size_t mappings = 0;
    std::size_t reservations = 0;
    std::size_t segments = 0;
    std::size_t pinned = 0;

    bool operator==(const Inventory&) const = default;
  };
  Inventory inventory();

  std::size_t free_bytes();
  Address reserve(std::size_t size);
  void unreserve(Span reservation);
  std::optional<Page> create_page(std::size_t size);
  void release_page(Page page);
  void map(Address at, std::span<const Page> pages);
  void unmap(Span pages);
  ExportedPage export_page(Page page);
  Page import_page(const ExportedPage& page);
  std::optional<Address> allocate_segment(std::size_t size);
  void free_segment(Span segment);
  Address allocate_pinned(std::size_t size);
  void free_pinned(Span memory);

 private:
  struct Stored {
    ExportedPage place;
    bool imported = false;
    int mappings = 0;
  };

  // One descriptor serves all the pages of a file, so a large block stays under the limit on them.
  struct ImportedFile {
    std::uint64_t inode;
    int descriptor;
    int pages;
  };

  Stored& stored(Page page);
  void unmap_locked(Span pages);

  std::mutex mutex_;
  int file_ = -1;
  std::uint64_t file_end_ = 0;  // Offsets are never reused: the file is sparse.
  std::size_t capacity_;
  std::size_t used_bytes_ = 0;
  std::uint64_t last_handle_ = 0;
  std::map<std::uint64_t, Stored> pages_;
  std::vector<ImportedFile> imported_files_;
  std::map<Address, Page> mappings_;
  std::map<Address, std::size_t> reservations_;
  std::map<Address, std::size_t> segments_;
  std::map<Address, std::size_t> pinned_;
};

}  // namespace gpuheap
