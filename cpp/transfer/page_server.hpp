#pragma once

// Hands the pages of live blocks to other processes of the same user. The other end is
// gpuheap/_memory/sharing.py or `PageClient`. This end is native because it must answer while the
// program holds the GIL.

#include <poll.h>

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "heap/heap.hpp"

namespace gpuheap {

class PageServer {
 public:
  // A large block has more pages than a process may have open descriptors.
  static constexpr std::size_t kPagesAMessage = 64;

  struct Identity {
    std::array<std::uint8_t, 8> name;
    std::array<std::uint8_t, 16> secret;

    [[nodiscard]] std::string socket_name() const;
    [[nodiscard]] std::string secret_text() const;
    bool operator==(const Identity&) const = default;
  };

  struct Request {
    std::array<char, 32> secret;
    std::uint64_t heap_key;  // Zero asks for the bytes whose key is `address`.
    Address address;
    std::uint64_t first;   // The reply lists the block's pages from this one on.
    std::uint64_t wanted;  // A bit for each of those whose descriptor is to come with it.
  };

  // This process's server. The first call starts it, and it serves until the process ends.
  static PageServer& get();

  [[nodiscard]] const Identity& identity() const { return identity_; }
  void add(std::uint64_t key, const std::shared_ptr<Heap>& heap);
  std::uint64_t add_bytes(const std::string& bytes);  // Returns their key.

 private:
  struct Reply;

  PageServer();

  [[noreturn]] void serve();
  bool admit();
  bool answer(int connection);
  void look_up(const Request& request, pid_t receiver, Reply& reply);

  // It is held for a whole answer, so that no fork inherits a descriptor that keeps a page alive.
  std::mutex mutex_;
  Identity identity_{};
  std::vector<std::string> bytes_;
  std::map<std::uint64_t, std::weak_ptr<Heap>> heaps_;
  std::vector<pollfd> sockets_;  // The listener comes first.
};

}  // namespace gpuheap
