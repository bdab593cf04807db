#include "record/ring.hpp"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <bit>
#include <cstring>
#include <fstream>

#include "base/error.hpp"
#include "base/units.hpp"
#include "record/writer_link.hpp"

namespace gpuheap {

// gpuheap/_recording/writer/ring.py reads this layout. Each side's counters have a cache line to
// themselves.
struct Ring::Header {
  alignas(64) std::atomic<std::uint64_t> written;
  alignas(64) std::atomic<std::uint64_t> read;
  std::atomic<std::uint64_t> refused;  // The writer wants no more.
  alignas(64) std::atomic<bool> gave_up;
  std::array<char, 63> cause;  // Of giving up, for the trace's header.
  alignas(64) std::array<char, 4 * KiB - 192> command;
};

namespace {

constexpr std::size_t kHeaderBytes = 4 * KiB;
constexpr std::size_t kMostRows = std::size_t{1} << 18;  // Half a second of the busiest job.
// A ring gets its memory in steps of so many rows, since most processes of a job write few.
constexpr std::size_t kRowsAStep = std::size_t{1} << 12;
constexpr std::size_t kMostTexts = 1 << 16;  // A program may give every block a name of its own.

constexpr std::size_t bytes_for(std::size_t rows) { return kHeaderBytes + rows * sizeof(Row); }

// `ulimit -f` applies to files in memory too, and a signal ends a process that goes beyond it.
std::size_t rows_allowed() {
  rlimit limit{};
  check_system(getrlimit(RLIMIT_FSIZE, &limit));
  if (limit.rlim_cur < bytes_for(1)) throw Error("its limit on the size of files is too low");
  return std::bit_floor(std::min(kMostRows, (limit.rlim_cur - kHeaderBytes) / sizeof(Row)));
}

// A fault for each page would cost more than its rows, and one that failed would kill the job.
bool populate([[maybe_unused]] void* begin, [[maybe_unused]] std::size_t nbytes) {
#ifdef MADV_POPULATE_WRITE
  return madvise(begin, nbytes, MADV_POPULATE_WRITE) == 0 || (errno != ENOMEM && errno != EFAULT);
#else
  return true;
#endif
}

}  // namespace

std::int64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

Ring::Ring(std::string folder) : folder_(std::move(folder)) {
  static_assert(sizeof(Header) == kHeaderBytes && sizeof(Row) == 64);
  try {
    open();
  } catch (const Error& error) {
    if (belongs_to_another_user(folder_)) throw Error(folder_ + " belongs to another user");
    leave_excuse(folder_, error.what());
    throw Error("It cannot join the recording in " + folder_ + ": " + error.what());
  }
}

// The file is in memory. One on a disk would take the job's own temporary space, and a store to a
// page that a full disk cannot back would kill the job.
void Ring::open() {
  const std::size_t rows = rows_allowed();
  const std::size_t nbytes = bytes_for(rows);
  const int file = check_system(memfd_create("gpuheap-ring", MFD_CLOEXEC));
  const Rollback close_file([&] { close(file); });
  check_system(ftruncate(file, static_cast<off_t>(nbytes)));
  void* mapped = mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  check_system(mapped == MAP_FAILED ? -1 : 0);
  Rollback unmap([&] { munmap(mapped, nbytes); });
  madvise(mapped, nbytes, MADV_DONTFORK);
  check_system(populate(mapped, kHeaderBytes) ? 0 : -1);
  header_ = static_cast<Header*>(mapped);
  rows_ = reinterpret_cast<Row*>(header_ + 1);
  row_mask_ = rows - 1;
  std::ifstream("/proc/self/cmdline").read(header_->command.data(), sizeof(Header::command));
  hand_to_writer(folder_, file);
  unmap.dismiss();
}

Ring::~Ring() { munmap(header_, bytes_for(row_mask_ + 1)); }

void Ring::append(Row row, const std::string* name) {
  if (stopped_) return;
  if (row.stack > stacks_defined_) define_stacks_up_to(row.stack, row.time_ns);
  if (name != nullptr) {
    make_room_for_texts();
    row.text = number_of(*name);
  }
  push(row);
}

void Ring::push(const Row& row) {
  if (backlog_.empty() && (written_ < room_ends_at_ || find_room())) [[likely]] {
    return store(row);
  }
  if (!stopped_) backlog_.push_back(row);
}

void Ring::store(const Row& row) {
  rows_[written_ & row_mask_] = row;
  header_->written.store(++written_, std::memory_order_release);
  // The next lock's atomic exchange would wait for the store to a line that is not in the cache.
  __builtin_prefetch(&rows_[(written_ + 2) & row_mask_], /*rw=*/1);
}

bool Ring::find_room() {
  if (stopped_) return false;
  if (written_ > row_mask_) {
    stopped_ = header_->refused != 0;
    if (!stopped_) room_ends_at_ = header_->read.load(std::memory_order_acquire) + row_mask_ + 1;
  } else if (const std::size_t rows = std::min(kRowsAStep, row_mask_ + 1);
             populate(rows_ + written_, rows * sizeof(Row))) {
    room_ends_at_ += rows;
  } else {
    give_up("the machine ran out of memory");
  }
  return written_ < room_ends_at_;
}

bool Ring::drain() {
  for (; has_backlog() && (written_ < room_ends_at_ || find_room()); backlog_.pop_front()) {
    store(backlog_.front());
    writer_.reset();
  }
  if (has_backlog() && !stopped_) {
    if (writer_ == nullptr) writer_ = std::make_unique<WriterWatch>(folder_);
    const char* cause = writer_->reason_to_give_up();
    // A writer that has finished is gone too, but has refused the ring first.
    if (cause != nullptr && header_->refused == 0) give_up(cause);
  }
  if (stopped_) backlog_.clear();
  return !has_backlog();
}

void Ring::give_up(const char* cause) {
  stopped_ = true;
  std::string_view(cause).copy(header_->cause.data(), header_->cause.size());
  header_->gave_up.store(true, std::memory_order_release);
  std::fprintf(stderr, "gpuheap: the recording of process %d stops here, as %s.\n", getpid(),
               cause);
}

void Ring::define_stacks_up_to(StackId stack, std::int64_t time_ns) {
  while (stacks_defined_ < stack) {
    const StackFrame frame = stacks().frame(++stacks_defined_);
    make_room_for_texts();
    push({.time_ns = time_ns,
          .block = frame.parent,
          .address = number_of(*frame.file),
          .nbytes = static_cast<std::uint64_t>(frame.line),
          .stack = stacks_defined_,
          .text = number_of(*frame.function),
          .op = Op::Frame});
  }
}

void Ring::make_room_for_texts() {
  if (texts_.size() < kMostTexts) return;
  texts_.clear();
  push({.op = Op::ForgetTexts});
}

std::uint32_t Ring::number_of(const std::string& text) {
  const auto [entry, added] = texts_.try_emplace(text, texts_.size() + 1);
  constexpr std::size_t kBytesARow = offsetof(Row, stack);
  for (std::size_t sent = 0; added && sent <= text.size(); sent += kBytesARow) {
    const auto bytes = static_cast<std::uint32_t>(std::min(kBytesARow, text.size() - sent));
    Row part{.text = entry->second, .heap = bytes, .op = Op::Text};
    std::memcpy(static_cast<void*>(&part), text.data() + sent, bytes);
    push(part);
  }
  return entry->second;
}

}  // namespace gpuheap
