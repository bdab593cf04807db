#include "transfer/page_client.hpp"

#include "base/error.hpp"
#include "base/sockets.hpp"

namespace gpuheap {
namespace {

[[noreturn]] void throw_no_answer() {
  throw Error(
      "The process that shared this GPU memory does not answer. It must keep running until others "
      "have opened the memory.");
}

}  // namespace

struct PageClient::Reply {
  Reply() = default;
  Reply(const Reply&) = delete;
  Reply& operator=(const Reply&) = delete;
  ~Reply() { std::ranges::for_each(descriptors, close); }

  std::array<std::uint64_t, 512> words{};
  std::size_t size = 0;  // In bytes.
  std::vector<int> descriptors;

  [[nodiscard]] std::string rest() const {
    return {reinterpret_cast<const char*>(&words[1]), size - sizeof words[0]};
  }
};

PageClient::PageClient(const PageServer::Identity& server)
    : server_(server), connection_(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)) {
  if (connection_ < 0) throw Error("Too many files are open to receive GPU memory.");
  Rollback hang_up([&] { close(connection_); });
  const SocketName name(server.socket_name());
  if (TEMP_FAILURE_RETRY(connect(connection_, name.get(), name.size)) != 0) throw_no_answer();
  // Once the server has ended, any user can bind a socket of the same name.
  if (peer_of(connection_).uid != geteuid()) {
    throw Error("The process that shared this GPU memory belongs to another user.");
  }
  constexpr timeval kPatience{.tv_sec = 120};
  setsockopt(connection_, SOL_SOCKET, SO_RCVTIMEO, &kPatience, sizeof kPatience);
  hang_up.dismiss();
}

PageClient::~PageClient() { close(connection_); }

bool PageClient::is_this_process() const { return peer_of(connection_).pid == getpid(); }

void PageClient::ask(PageServer::Request request, Reply& reply) {
  server_.secret_text().copy(request.secret.data(), request.secret.size());
  if (send(connection_, &request, sizeof request, MSG_NOSIGNAL) < 0) throw_no_answer();
  iovec content{reply.words.data(), sizeof reply.words};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(PageServer::kPagesAMessage * sizeof(int))> control{};
  msghdr message{nullptr, 0, &content, 1, control.data(), control.size()};
  const ssize_t size = TEMP_FAILURE_RETRY(recvmsg(connection_, &message, MSG_CMSG_CLOEXEC));
  if (size <= 0) throw_no_answer();
  if (const cmsghdr* header = CMSG_FIRSTHDR(&message)) {
    reply.descriptors.resize((header->cmsg_len - CMSG_LEN(0)) / sizeof(int));
    std::memcpy(reply.descriptors.data(), CMSG_DATA(header),
                reply.descriptors.size() * sizeof(int));
  }
  reply.size = std::max<std::size_t>(size, sizeof reply.words[0]);
  if (reply.words[0] == 0) throw Error("The process that shared it refused. " + reply.rest());
}

void PageClient::fetch_pages(std::uint32_t heap, Address block,
                             const std::function<void(std::uint64_t, ExportedPage)>& take) {
  constexpr std::size_t kWordsAPage = 3;
  for (std::uint64_t first = 0, count = 1; first < count;) {
    Reply reply;
    ask({.heap_key = heap, .address = block, .first = first, .wanted = ~std::uint64_t{0}}, reply);
    count = reply.words[0];
    const std::size_t listed = reply.size / sizeof reply.words[0] / kWordsAPage;
    if (listed == 0) return;  // The block has been freed, and a smaller one has its address.
    if (reply.descriptors.size() < listed) {
      throw Error("Too many files are open to receive GPU memory. Raise `ulimit -n`.");
    }
    for (std::size_t i = 0; i < listed; ++i, ++first) {
      const std::uint64_t* page = &reply.words[1 + (i * kWordsAPage)];
      take(page[0], {.descriptor = reply.descriptors[i], .offset = page[2], .size = page[1]});
    }
  }
}

std::string PageClient::fetch_bytes(std::uint64_t key) {
  Reply reply;
  ask({.heap_key = 0, .address = key}, reply);
  return reply.rest();
}

}  // namespace gpuheap
