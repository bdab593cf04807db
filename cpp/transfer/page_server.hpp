#pragma once

// Hands the pages of live blocks to other processes of the same user. gpuheap/_memory/sharing.py is
// the other end. This end is native because it must answer while the program holds the GIL.

#include <poll.h>

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "heap/heap.hpp"

namespace gpuheap {

class PageServer {
 public:
  // Takes over a listening socket that does not block, and serves it until the process ends.
  static PageServer& start(int listener, std::string secret);

  void add(std::uint64_t key, const std::shared_ptr<Heap>& heap);

 private:
  struct Request;
  struct Reply;

  PageServer(int listener, std::string secret);

  [[noreturn]] void serve();
  bool admit();
  bool answer(int connection);
  void look_up(const Request& request, pid_t receiver, Reply& reply);

  // It is held for a whole answer, so that no fork inherits a descriptor that keeps a page alive.
  std::mutex mutex_;
  std::string secret_;
  std::map<std::uint64_t, std::weak_ptr<Heap>> heaps_;
  std::vector<pollfd> sockets_;  // The listener comes first.
};

}  // namespace gpuheap
