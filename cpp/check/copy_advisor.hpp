#pragma once

#include <unordered_set>

#include "base/calling_thread.hpp"
#include "check/evidence.hpp"

namespace gpuheap::check {

// What the host's side of a copy holds.
struct Content {
  Span host;
  std::uint64_t sample = 0;  // A hash of a few pieces.
  // The hash covers every byte, since a solver may change one element of its matrix. Hashing takes
  // several times as long as copying, so a large copy is hashed only by `hash_in_full`.
  std::optional<std::uint64_t> hash;
  bool uniform = false;

  // Empty if the copy is too small to matter.
  static std::optional<Content> of(const Rows& host_side);
  void hash_in_full();
};

// Finds copies that a program could do without.
class CopyAdvisor {
 public:
  struct Copy {
    CallSiteId site = kNoCallSite;
    Content content;
    std::int64_t nanoseconds = 0;
  };

  explicit CopyAdvisor(Evidence& evidence) : evidence_(evidence) {}

  bool has_seen_sample(const Content& content);  // Also remembers the sample.
  void uploaded(const Copy& upload);
  void downloaded(const Copy& download);
  // A later upload from there is not judged: its bytes may not have arrived when it is queued.
  void will_download_to(Address host);

  // PyTorch's blocking copy is an asynchronous call and a wait. So a pageable copy is reported only
  // if the thread's next call is more work, and not a wait.
  void was_not_asynchronous(CallSiteId site, std::size_t nbytes, std::int64_t nanoseconds);
  void thread_waits() { unawaited_.erase(this_threads_number()); }
  void thread_went_on();

 private:
  Evidence& evidence_;
  std::map<CallSiteId, std::deque<std::uint64_t>> uploads_by_site_;
  std::deque<std::uint64_t> upload_samples_;
  std::unordered_set<std::uint64_t> samples_;
  std::deque<Copy> downloads_;
  std::unordered_set<Address> written_by_streams_;
  std::map<std::uint64_t, Sighting> unawaited_;
};

}  // namespace gpuheap::check
