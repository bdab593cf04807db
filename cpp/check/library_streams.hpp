#pragma once

#include <set>

#include "check/call_sites.hpp"
#include "record/calling_library.hpp"

namespace gpuheap::check {

enum class Author : std::uint8_t {
  Program,
  Library,       // One of NVIDIA's, on a stream that the program has given it.
  LibraryAside,  // On a stream of its own.
};

// A library such as cuDNN spreads one call over streams that it has made for itself. How it keeps
// that work apart is beyond what the checker can see, and beyond what the program could mend.
inline bool is_a_librarys_business(Author one, Author other) {
  return std::min(one, other) != Author::Program && std::max(one, other) == Author::LibraryAside;
}

// Knows those streams, and who queues the work from each place in the program.
class LibraryStreams {
 public:
  // Handles are reused, so each new stream replaces what was known of its handle.
  void made(StreamHandle stream, bool by_library) {
    streams_.erase(stream);
    if (by_library) streams_.insert(stream);
  }

  // Call it from the thread that is queuing the work.
  Author author_of(const Work& work, CallSiteId site, bool is_among_first) {
    if (streams_.empty()) return Author::Program;  // Nothing depends on the answer then.
    if (streams_.contains(work.queue.stream)) return Author::LibraryAside;
    if (site >= by_site_.size()) by_site_.resize(site + 1);
    std::optional<Author>& known = by_site_[site];
    // One line may fill or copy both for itself and through a library, so its first few all count.
    if (!known || (is_among_first && known == Author::Program)) {
      known = calling_library() != nullptr ? Author::Library : Author::Program;
    }
    return *known;
  }

 private:
  std::set<StreamHandle> streams_;
  std::vector<std::optional<Author>> by_site_;
};

}  // namespace gpuheap::check
