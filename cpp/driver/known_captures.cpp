#include "driver/known_captures.hpp"

#include <mutex>

#include "base/calling_thread.hpp"

namespace gpuheap {
namespace {

constexpr Era kEveryEra = ~Era{0};

}  // namespace

// Inline definitions would give the Python module copies of its own.
std::atomic<bool> KnownCaptures::expects_undeclared_{false};
std::atomic<Era> KnownCaptures::era_{0};
std::atomic<KnownCaptures*> KnownCaptures::with_graphs_{nullptr};

std::shared_ptr<DeclaredCapture> KnownCaptures::declare() {
  auto declared = std::make_shared<DeclaredCapture>();
  {
    const std::lock_guard guard(lock_);
    add_open({kNoCapture, kDefaultStream, declared});  // That stream itself cannot be captured.
  }
  if (guarded_calls_ > 0) {
    const Waiting waiting;
    for (Backoff backoff; guarded_calls_ > 0;) backoff.pause();
  }
  return declared;
}

bool KnownCaptures::any_declared() { return open_on(kDefaultStream).has_value(); }

void KnownCaptures::add_stream(StreamHandle stream) {
  const std::lock_guard guard(lock_);
  streams_.insert(stream);
}

void KnownCaptures::remove_stream(StreamHandle stream) {
  const std::lock_guard guard(lock_);
  streams_.erase(stream);
}

KnownCaptures::Capture KnownCaptures::follow(StreamHandle stream, CaptureId id) {
  const std::lock_guard guard(lock_);
  drop_ended();
  for (const Capture& capture : open_) {
    if (capture.id == id && capture.stream == stream) return capture;
  }
  add_open({id, stream, driver_.watch_capture(stream)});
  return open_.back();
}

void KnownCaptures::add_open(Capture capture) {
  open_.push_back(std::move(capture));
  following_ = true;
  named_before_ = kEveryEra;
  if (std::exchange(listed_, true)) return;
  next_with_graphs_ = with_graphs_;
  while (!with_graphs_.compare_exchange_weak(next_with_graphs_, this)) {
  }
}

std::optional<KnownCaptures::Capture> KnownCaptures::find_open(StreamHandle stream) {
  const std::lock_guard guard(lock_);
  drop_ended();
  const auto found = std::ranges::find(open_, stream, &Capture::stream);
  return found == open_.end() ? std::nullopt : std::optional(*found);
}

bool KnownCaptures::any_open() {
  const std::lock_guard guard(lock_);
  drop_ended();
  return !open_.empty() || std::ranges::any_of(streams_, [&](StreamHandle stream) {
    return driver_.capture_id(stream) != kNoCapture;
  });
}

void KnownCaptures::notice_ends() {
  const std::lock_guard guard(lock_);
  drop_ended();
}

void KnownCaptures::drop_ended() {
  for (std::size_t i = open_.size(); i-- > 0;) {
    if (open_[i].watch->capturing()) continue;
    if (graphs_.size() == graphs_.capacity()) {
      std::erase_if(graphs_, [](const Graph& graph) { return !graph.watch->graph_alive(); });
    }
    graphs_.push_back({++era_, open_[i].watch});
    std::swap(open_[i], open_.back());
    open_.pop_back();
  }
  following_ = !open_.empty();
}

// A capture whose end nobody has noticed yet can count as open: each new block would have noticed.
Era KnownCaptures::forget_dead_graphs() {
  const std::lock_guard guard(lock_);
  if (std::ranges::any_of(open_, [](const Capture& open) { return open.watch->graph_alive(); })) {
    return kEveryEra;
  }
  while (!graphs_.empty() && !graphs_.back().watch->graph_alive()) graphs_.pop_back();
  return named_before_ = graphs_.empty() ? 0 : graphs_.back().names_before;
}

Era KnownCaptures::era_on_all_devices() {
  for (KnownCaptures* each = with_graphs_; each != nullptr; each = each->next_with_graphs_) {
    each->era();
  }
  return era_;
}

bool KnownCaptures::any_device_may_name(Era born) {
  for (KnownCaptures* each = with_graphs_; each != nullptr; each = each->next_with_graphs_) {
    if (each->may_name(born)) return true;
  }
  return false;
}

}  // namespace gpuheap
