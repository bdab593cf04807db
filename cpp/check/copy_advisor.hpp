#pragma once

#include <bit>
#include <cstring>
#include <unordered_set>

#include "base/calling_thread.hpp"
#include "check/evidence.hpp"

namespace gpuheap::check {

void remember(auto& latest, const auto& item) {
  constexpr std::size_t kRemembered = 8;
  latest.push_front(item);
  if (latest.size() > kRemembered) latest.pop_back();
}

// Returns whether the item is new.
inline bool add_within_bounds(std::unordered_set<std::uint64_t>& known, std::uint64_t item) {
  constexpr std::size_t kMostKnown = 1 << 16;
  if (known.size() == kMostKnown) known.clear();
  return known.insert(item).second;
}

inline std::uint64_t hash_of(Address begin, std::size_t size) {
  return std::hash<std::string_view>{}({static_cast<const char*>(pointer_to(begin)), size});
}

inline std::uint64_t sample_of(Span host) {
  constexpr std::size_t kPieces = 16;
  constexpr std::size_t kPiece = 256;
  std::uint64_t sample = host.size();
  for (std::size_t piece = 0; piece < kPieces; ++piece) {
    const std::size_t offset = (host.size() - kPiece) / (kPieces - 1) * piece;
    sample = std::rotl(sample, 1) + hash_of(host.begin + offset, kPiece);
  }
  return sample;
}

// What the host's side of a copy holds.
struct Content {
  Span host;
  std::uint64_t sample = 0;  // A hash of a few pieces.
  // The hash covers every byte, since a solver may change one element of its matrix. Hashing takes
  // several times as long as copying, so a large copy is hashed only by `hash_in_full`.
  std::optional<std::uint64_t> hash;
  bool uniform = false;

  // Empty if the copy is too small to matter.
  static std::optional<Content> of(const Rows& host_side) {
    constexpr std::size_t kWorthAdvice = 1 * KiB;
    constexpr std::size_t kWidestElement = 8;
    constexpr std::size_t kCheapToHash = 256 * KiB;
    const std::size_t size = host_side.size();
    if (size < kWorthAdvice || host_side.has_gaps()) return std::nullopt;
    const auto* bytes = static_cast<const char*>(pointer_to(host_side.address));
    const bool uniform = std::memcmp(bytes, bytes + kWidestElement, size - kWidestElement) == 0;
    if (!uniform && size > kCheapToHash) {
      return Content{host_side.span(), sample_of(host_side.span())};
    }
    const std::uint64_t hash = hash_of(host_side.address, uniform ? kWidestElement : size);
    return Content{host_side.span(), hash, hash, uniform};
  }

  void hash_in_full() { hash = hash_of(host.begin, host.size()); }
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

  // Also remembers the sample.
  bool has_seen_sample(const Content& content) {
    return !add_within_bounds(samples_, content.sample);
  }

  void uploaded(const Copy& upload) {
    const Content& content = upload.content;
    const Span host = content.host;
    if (written_by_streams_.contains(host.begin)) return;
    const bool was_the_hosts = contains(upload_samples_, content.sample);
    remember(upload_samples_, content.sample);
    if (!content.hash) return;
    const std::uint64_t hash = *content.hash;
    Sighting seen{.bytes = host, .culprit = upload.site, .nanoseconds = upload.nanoseconds};
    // Bytes that the host had before the download may be its own copy, and made no round trip.
    const auto download = std::ranges::find_if(downloads_, [&](const Copy& earlier) {
      return earlier.content.hash == hash && earlier.content.host.size() == host.size() &&
             (earlier.content.host == host || (!content.uniform && !was_the_hosts));
    });
    std::deque<std::uint64_t>& from_here = uploads_by_site_[upload.site];
    if (download != downloads_.end()) {
      seen.what = "round-trip";
      seen.earlier = download->site;
      seen.nanoseconds += download->nanoseconds;
      downloads_.erase(download);
    } else if (content.uniform) {
      seen.what = "constant-upload";
    } else if (contains(from_here, hash)) {
      seen.what = "repeated-upload";
    } else {
      remember(from_here, hash);
    }
    if (*seen.what != '\0') evidence_.add(seen);
  }

  void downloaded(const Copy& download) { remember(downloads_, download); }
  // A later upload from there is not judged: its bytes may not have arrived when it is queued.
  void will_download_to(Address host) { add_within_bounds(written_by_streams_, host); }

  // PyTorch's blocking copy is an asynchronous call and a wait. So a pageable copy is reported only
  // if the thread's next call is more work, and not a wait.
  void was_not_asynchronous(CallSiteId site, std::size_t nbytes, std::int64_t nanoseconds) {
    if (nbytes <= kLargestInlineUpload) return;
    unawaited_[this_threads_number()] = {
        .what = "pageable-copy", .bytes{0, nbytes}, .culprit = site, .nanoseconds = nanoseconds};
  }

  void thread_waits() { unawaited_.erase(this_threads_number()); }

  void thread_went_on() {
    if (unawaited_.empty()) return;
    if (const auto copy = unawaited_.extract(this_threads_number())) evidence_.add(copy.mapped());
  }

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
