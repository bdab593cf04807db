#pragma once

// The other end of `PageServer`, for a process that may have no Python.

#include <functional>

#include "transfer/page_server.hpp"

namespace gpuheap {

// Every call throws if the server is gone, is another user's, or refuses.
class PageClient {
 public:
  explicit PageClient(const PageServer::Identity& server);
  PageClient(const PageClient&) = delete;
  PageClient& operator=(const PageClient&) = delete;
  ~PageClient();

  [[nodiscard]] bool is_this_process() const;

  // Gives `take` each page of a block in turn. A page's descriptor lasts for that call.
  void fetch_pages(std::uint32_t heap, Address block,
                   const std::function<void(std::uint64_t serial, ExportedPage)>& take);
  std::string fetch_bytes(std::uint64_t key);

 private:
  struct Reply;
  void ask(PageServer::Request request, Reply& reply);

  PageServer::Identity server_;
  int connection_;
};

}  // namespace gpuheap
