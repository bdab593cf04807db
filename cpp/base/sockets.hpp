#pragma once

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <span>
#include <string>
#include <vector>

namespace gpuheap {

// Who is at the other end of a Unix socket. It is nobody if the system does not tell.
inline ucred peer_of(int connection) {
  constexpr ucred kNobody{.pid = 0, .uid = ~uid_t{0}, .gid = ~gid_t{0}};
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 ? peer : kNobody;
}

// A Unix socket's name, as `bind` and `connect` take it.
struct SocketName {
  explicit SocketName(const std::string& name)
      : size(offsetof(sockaddr_un, sun_path) +
             name.copy(address.sun_path, sizeof address.sun_path)) {}

  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{AF_UNIX};
  socklen_t size;
};

// Returns what `sendmsg` does.
inline int send_with_files(int connection, std::string bytes, std::span<const int> files) {
  iovec content{bytes.data(), bytes.size()};
  std::vector<char> control(files.empty() ? 0 : CMSG_SPACE(files.size_bytes()));
  const msghdr message{nullptr, 0, &content, 1, control.data(), control.size()};
  if (cmsghdr* header = CMSG_FIRSTHDR(&message)) {
    *header = {CMSG_LEN(files.size_bytes()), SOL_SOCKET, SCM_RIGHTS};
    std::memcpy(CMSG_DATA(header), files.data(), files.size_bytes());
  }
  return static_cast<int>(TEMP_FAILURE_RETRY(sendmsg(connection, &message, MSG_NOSIGNAL)));
}

}  // namespace gpuheap
