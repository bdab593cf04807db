#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include "check/conflicts.hpp"
#include "check/copy_advisor.hpp"
#include "check/host_signals.hpp"
#include "check/host_writes.hpp"
#include "record/calling_library.hpp"
#include "runtime/runtime.hpp"

namespace gpuheap::check {

inline Location in_pinned_heap(Driver& device, Address address) {
  return runtime().pinned_heap(kind_of(device)).locate(address);
}

inline bool is_pinned(Driver& device, Address address) {
  const Location::Kind where = in_pinned_heap(device, address).kind;
  if (where != Location::Kind::Elsewhere) return where == Location::Kind::Block;
  return device.memory().identify(address).kind == KnownMemory::Kind::Pinned;
}

// The host's side of a copy or a fill.
struct HostCopy {
  Rows rows;
  bool writes = false;
  bool outlasts_call = false;
};

// Finds pinned memory that changes or goes while a queued copy uses it. A copy is pending until the
// program knows that it is done, so it does not matter when the copy really ran.
class HostRaces {
 public:
  HostRaces(Order& order, HostSignals& signals, CallSites& call_sites, Evidence& evidence,
            Coverage& coverage)
      : order_(order),
        signals_(signals),
        call_sites_(call_sites),
        evidence_(evidence),
        coverage_(coverage) {}

  // `closely`: read all of a large source, and not only a sample.
  void will_copy(const HostCopy& side, CallSiteId site, const Track& track, bool closely) {
    const auto& [rows, writes, outlasts_call] = side;
    std::erase_if(pending_, [&](Copy& earlier) {
      if (!rows_overlap(earlier.rows, rows)) return false;
      compare(earlier);
      earlier.is_passed_on |= !writes;
      if (writes || earlier.writes) {
        earlier.digest.reset();
        if (signals_.is_unordered(earlier.moment, track)) {
          evidence_.add({"host-unordered", nullptr, rows.span(), site, {}, true, earlier.site});
        }
      }
      // In a loop that never waits, each copy takes the place of the one before it.
      return outlasts_call && earlier.site == site && earlier.writes == writes &&
             earlier.moment.track == track.now.track && earlier.rows.address == rows.address &&
             earlier.rows.size() == rows.size();
    });
    if (!outlasts_call) return;

    Copy copy{rows, writes, site, track.now, track.queue.device, closely};
    copy.buffer = buffer_around(*copy.device, rows.address);
    if (writes) {
      writes_.add(rows.span(), track.now);
    } else {
      take_digest(copy, track);
    }
    keep(copy);
  }

  // Many streams may store to one flag, so that is never a race.
  void will_store_flag(Span flag, Moment moment) {
    for (Copy& copy : pending_) {
      if (!copy.rows.span().overlaps(flag)) continue;
      compare(copy);
      copy.digest.reset();
    }
    writes_.add(flag, moment);
  }

  // A kernel or a function has an address that is in no block. If that is pinned memory, the work
  // may be the one that changes it. It seldom goes backwards from its pointer.
  void will_be_given(Address pointer, Moment moment) {
    for_each_in_buffer_of(pointer, [&](Copy& copy) {
      if (pointer >= copy.rows.span().end) return doubt(copy);
      compare(copy);
      copy.digest.reset();
    });
    writes_.add_pointer(pointer, moment);
  }

  // The same for a word that may be left over from an earlier call.
  void may_be_given(Address word, Moment moment) {
    for_each_in_buffer_of(word, [&](Copy& copy) { doubt(copy); });
    writes_.add_possible_pointer(word, moment);
  }

  void anything_may_be_written(Moment moment) {
    compare_all();
    for (Copy& copy : pending_) {
      copy.digest.reset();
      copy.is_passed_on = true;
    }
    writes_.add_unknown_work(moment);
  }

  void compare_all() {
    for (Copy& copy : pending_) compare(copy);
  }

  // The program is about to learn that these copies are done, and has not acted on that yet.
  void settle() {
    std::erase_if(pending_, [&](Copy& copy) {
      return order_.known_done(copy.moment) ? (compare(copy), true)
                                            : signals_.may_know_of(copy.moment);
    });
  }

  void forget_all() { pending_.clear(); }

  // The driver waits for the copies and then unmaps the buffer, which no thread may read meanwhile.
  void will_unpin(Address buffer) {
    compare_all();
    std::erase_if(pending_, [&](const Copy& copy) { return copy.buffer.contains(buffer); });
  }

  // A `kept` block is not reused before its transfers are done. PyTorch and CuPy let a program free
  // first and wait later, so there it is the block's reuse that is too early.
  void freed(Span block, Library library, bool kept, StackId stack) {
    std::erase_if(pending_, [&](Copy& copy) {
      if (!block.contains(copy.rows.address)) return false;
      compare(copy);
      if (kept) {
        doubt_if_never_awaited(copy);
        return true;
      }
      copy.digest.reset();  // The heap may give the pages back.
      copy.freed_at = call_sites_.id_of({.stack = stack});
      if (caches_by_stream(library)) return false;
      report("host-freed", copy);
      return true;
    });
  }

  void reused(Span block) {
    std::erase_if(pending_, [&](const Copy& copy) {
      if (!block.overlaps(copy.rows.span())) return false;
      if (copy.freed_at != kNoCallSite) report("host-freed", copy);
      return true;
    });
  }

 private:
  struct Copy {
    Rows rows;  // Of the host's side.
    bool writes = false;
    CallSiteId site = kNoCallSite;
    Moment moment;
    Driver* device = nullptr;
    bool closely = false;
    Span buffer;
    std::optional<std::uint64_t> digest;  // Empty if a change would prove nothing.
    bool sure = true;  // No queued work could make a change, or be waiting for the host to make it.
    bool is_unmapped = false;
    bool is_passed_on = false;  // Later work on a stream may read what it has downloaded.
    CallSiteId freed_at = kNoCallSite;
  };

  static Span buffer_around(Driver& device, Address address) {
    const Location ours = in_pinned_heap(device, address);
    if (ours.kind == Location::Kind::Block) return ours.span;
    const Span allocation = device.memory().identify(address).allocation;
    return allocation.contains(address) ? allocation : Span{address, address + 1};
  }

  // cuSOLVER changes entries of a matrix that it is uploading, knowing that no kernel uses them.
  // One line of Python may upload for any number of libraries, so the answer cannot be kept.
  static bool is_from_a_workspace() {
    const NvidiaLibrary* library = calling_library();
    return library != nullptr && library->computes_on_host;
  }

  void take_digest(Copy& copy, const Track& track) {
    const HostWrites::Answer is_written = writes_.reach(copy.rows.span(), copy.buffer);
    if (is_written == HostWrites::Answer::Yes || is_from_a_workspace()) return;
    copy.digest = digest_of(copy);
    copy.sure = is_written == HostWrites::Answer::No && !signals_.host_may_act_before(track);
  }

  void keep(const Copy& copy) {
    constexpr std::size_t kMostPending = 1024;
    if (pending_.size() == kMostPending) {
      compare(pending_.front());
      coverage_.fell_behind |= !signals_.may_know_of(pending_.front().moment);
      pending_.pop_front();
    }
    if (pending_.empty()) all_buffers_ = copy.buffer;
    all_buffers_ = {std::min(all_buffers_.begin, copy.buffer.begin),
                    std::max(all_buffers_.end, copy.buffer.end)};
    pending_.push_back(copy);
  }

  void for_each_in_buffer_of(Address address, const auto& visit) {
    if (!all_buffers_.contains(address)) return;
    for (Copy& copy : pending_) {
      if (!copy.buffer.contains(address)) continue;
      copy.is_passed_on = true;
      visit(copy);
    }
  }

  // A change so far is the host's, and a later one may not be.
  void doubt(Copy& copy) {
    if (copy.sure) compare(copy);
    copy.sure = false;
  }

  static std::uint64_t digest_of(const Copy& copy) {
    constexpr std::size_t kPiece = 256;
    constexpr std::size_t kPieces = 256;
    const Rows rows = copy.rows.has_gaps() ? copy.rows : Rows{copy.rows.address, copy.rows.size()};
    const bool whole = rows.size() <= (copy.closely ? 256 * MiB : 256 * KiB);
    std::uint64_t digest = 0;
    for (std::size_t at = 0; at < rows.size();) {
      const std::size_t column = at % rows.width;
      const std::size_t size = std::min(whole ? rows.width : kPiece, rows.width - column);
      digest = mix(digest, hash_of(rows.row(at / rows.width) + column, size));
      at += whole ? size : rows.size() / kPieces;
    }
    return digest;
  }

  void compare(Copy& copy) {
    if (!(copy.digest || copy.writes) || copy.is_unmapped || signals_.may_know_of(copy.moment))
      return;
    const Span span = copy.rows.span();
    if (in_pinned_heap(*copy.device, span.begin).kind == Location::Kind::Elsewhere) {
      if (!is_pinned(*copy.device, span.begin)) return copy.digest.reset();
      // A program can pin an array of its own, and then free it without telling CUDA.
      const Address page = round_down(span.begin, getpagesize());
      copy.is_unmapped = msync(pointer_to(page), span.end - page, MS_ASYNC) != 0 && errno == ENOMEM;
      if (copy.is_unmapped) return report("host-freed", copy);
    }
    if (!copy.digest || digest_of(copy) == copy.digest) return;
    copy.digest.reset();
    report("host-changed", copy);
  }

  // Nothing shows a read on the host. But if the program lets go of a download that it has never
  // waited for, then it has either read it too early or had no use for it.
  void doubt_if_never_awaited(const Copy& copy) {
    if (!copy.writes || copy.is_passed_on || signals_.may_know_of(copy.moment)) return;
    evidence_.add({"host-unawaited", nullptr, copy.rows.span(), copy.site, {}, /*sure=*/false});
  }

  void report(const char* what, const Copy& copy) {
    if (signals_.may_know_of(copy.moment)) return;
    const bool sure = copy.sure || copy.is_unmapped || copy.freed_at != kNoCallSite;
    evidence_.add({what, nullptr, copy.rows.span(), copy.site, {}, sure, copy.freed_at});
  }

  Order& order_;
  HostSignals& signals_;
  CallSites& call_sites_;
  Evidence& evidence_;
  Coverage& coverage_;
  std::deque<Copy> pending_;
  Span all_buffers_;  // Of the pending copies, and what lies between them.
  HostWrites writes_{order_};
};

}  // namespace gpuheap::check
