#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include "check/conflicts.hpp"
#include "check/copy_advisor.hpp"
#include "check/host_signals.hpp"
#include "record/calling_library.hpp"
#include "runtime/runtime.hpp"

namespace gpuheap::check {

// Finds pinned memory that changes or goes while a queued copy uses it. A copy is pending until the
// program knows that it is done, so it does not matter when the copy really ran.
class HostRaces {
 public:
  HostRaces(Order& order, HostSignals& signals, CallSites& call_sites, Evidence& evidence)
      : order_(order), signals_(signals), call_sites_(call_sites), evidence_(evidence) {}

  // `closely`: read all of a large source, and not only a sample.
  void will_copy(const Work& work, CallSiteId site, const Track& track, bool closely) {
    const bool uploads = work.kind == Work::Kind::Upload;
    const Rows& rows = uploads ? work.from : work.to;
    for (Copy& earlier : pending_) {
      if (!rows_overlap(earlier.rows, rows)) continue;
      compare(earlier);
      earlier.is_passed_on |= uploads;
      // In a loop that never waits, each upload would otherwise hash the source for all before it.
      const bool is_repeat = earlier.site == site && earlier.moment.track == track.now.track &&
                             earlier.rows.address == rows.address &&
                             earlier.rows.size() == rows.size();
      if (is_repeat && !work.waits) earlier.digest.reset();
      if (uploads && earlier.uploads) continue;
      earlier.digest.reset();
      if (signals_.is_unordered(earlier.moment, track)) {
        evidence_.add({"host-unordered", nullptr, rows.span(), site, {}, true, earlier.site});
      }
    }
    if (!work.pinned || work.waits) return;

    Copy copy{rows, uploads, site, track.now, work.queue.device, closely};
    copy.buffer = buffer_around(*copy.device, rows.address);
    if (uploads && !stream_may_write_to(copy) && !is_from_a_workspace()) {
      copy.digest = digest_of(copy);
    }
    copy.sure = !signals_.function_may_come_before(track);
    if (!uploads) written_[rows.address] = {rows.span().end, track.now};
    constexpr std::size_t kMostPending = 256;
    if (pending_.size() == kMostPending) {
      compare(pending_.front());
      pending_.pop_front();
    }
    pending_.push_back(copy);
  }

  // Queued work has an address that is in no block. If that is pinned memory, the work may be the
  // one that changes it.
  void may_be_written(Address address, Moment moment) {
    for (Copy& copy : pending_) {
      if (!copy.buffer.contains(address)) continue;
      copy.is_passed_on = true;
      compare(copy);
      copy.digest.reset();
    }
    auto& [end, last] = written_[address];
    end = kUnlimited;
    if (last != kInEveryReplay) last = moment;
    if (written_.size() < next_pruning_) return;
    std::erase_if(written_, [&](auto& each) { return order_.known_done(each.second.moment); });
    next_pruning_ = 2 * written_.size() + kFewestToPrune;
  }
  static constexpr Moment kInEveryReplay{kNoTrack, 1};

  void anything_may_be_written(Moment moment) {
    compare_all();
    for (Copy& copy : pending_) {
      copy.digest.reset();
      copy.is_passed_on = true;
    }
    order_.merge(unknown_work_, moment);
  }

  void compare_all() {
    for (Copy& copy : pending_) compare(copy);
  }

  // The program is about to learn that these copies are done, and has not acted on that yet.
  void settle() {
    std::erase_if(pending_, [&](Copy& copy) {
      return order_.known_done(copy.moment) && (compare(copy), true);
    });
  }

  void forget_all() { pending_.clear(); }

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
    bool uploads = false;
    CallSiteId site = kNoCallSite;
    Moment moment;
    Driver* device = nullptr;
    bool closely = false;
    Span buffer;
    std::optional<std::uint64_t> digest;  // Empty if a change would prove nothing.
    bool sure = true;  // No host function runs ahead of it, which could be filling the buffer.
    bool is_passed_on = false;  // Later work on a stream may read what it has downloaded.
    CallSiteId freed_at = kNoCallSite;
  };

  struct Written {
    Address end = 0;
    Moment moment;
  };

  static Location in_pinned_heap(Driver& device, Address address) {
    return runtime().pinned_heap(kind_of(device)).locate(address);
  }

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

  bool stream_may_write_to(const Copy& copy) {
    const auto is_done = [&](Moment moment) { return order_.known_done(moment); };
    if (!std::ranges::all_of(unknown_work_, is_done)) return true;
    const Span source = copy.rows.span();
    for (auto next = written_.lower_bound(copy.buffer.begin);
         next != written_.end() && next->first < source.end;) {
      if (is_done(next->second.moment)) {
        next = written_.erase(next);
      } else if ((next++)->second.end > source.begin) {
        return true;
      }
    }
    return false;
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
    if (!copy.digest) return;
    const Span source = copy.rows.span();
    const char* what = "host-changed";
    if (in_pinned_heap(*copy.device, source.begin).kind == Location::Kind::Elsewhere) {
      if (copy.device->memory().identify(source.begin).kind != KnownMemory::Kind::Pinned) {
        return copy.digest.reset();
      }
      // A program can pin an array of its own, and then free it without telling CUDA.
      const Address page = round_down(source.begin, getpagesize());
      if (msync(pointer_to(page), source.end - page, MS_ASYNC) != 0 && errno == ENOMEM) {
        what = "host-freed";
      }
    }
    if (what == std::string_view("host-changed") && digest_of(copy) == copy.digest) return;
    copy.digest.reset();
    report(what, copy);
  }

  // Nothing shows a read on the host. But if the program lets go of a download that it has never
  // waited for, then it has either read it too early or had no use for it.
  void doubt_if_never_awaited(const Copy& copy) {
    if (copy.uploads || copy.is_passed_on || signals_.may_know_of(copy.moment)) return;
    evidence_.add({"host-unawaited", nullptr, copy.rows.span(), copy.site, {}, /*sure=*/false});
  }

  void report(const char* what, const Copy& copy) {
    if (signals_.may_know_of(copy.moment)) return;
    const bool sure = copy.sure || copy.freed_at != kNoCallSite;
    evidence_.add({what, nullptr, copy.rows.span(), copy.site, {}, sure, copy.freed_at});
  }

  static constexpr std::size_t kFewestToPrune = 1024;

  Order& order_;
  HostSignals& signals_;
  CallSites& call_sites_;
  Evidence& evidence_;
  std::deque<Copy> pending_;
  std::map<Address, Written> written_;  // By queued work, from that address on.
  std::size_t next_pruning_ = kFewestToPrune;
  Clock unknown_work_;
};

}  // namespace gpuheap::check
