#include "record/writer_link.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <fstream>
#include <system_error>
#include <tuple>

#include "base/error.hpp"
#include "base/process_label.hpp"

namespace gpuheap {
namespace {

// Patience is counted in looks and not read from a clock, because a scheduler may suspend the job
// and its writer together for hours.
constexpr std::chrono::milliseconds kBetweenLooks{20};
constexpr std::chrono::seconds kPatienceWhileStopped{1};
constexpr std::chrono::seconds kPatience{30};

std::string own_name() { return process_label() + "-parent" + std::to_string(getppid()); }

// The path of a socket has at most 107 bytes, and that of the temporary folder may be longer.
void connect_in(const std::string& folder, int link) {
  const int place = check_system(open(folder.c_str(), O_PATH | O_CLOEXEC));
  const Rollback close_place([&] { close(place); });
  sockaddr_un address{.sun_family = AF_UNIX};
  const std::string path = "/proc/self/fd/" + std::to_string(place) + "/socket";
  path.copy(address.sun_path, sizeof(address.sun_path) - 1);
  const timeval patience{.tv_sec = kPatience.count()};
  check_system(setsockopt(link, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience)));
  const auto* generic = reinterpret_cast<const sockaddr*>(&address);
  check_system(static_cast<int>(TEMP_FAILURE_RETRY(connect(link, generic, sizeof(address)))));
}

// Once a writer has removed its folder, anybody can make one of that name.
void require_same_user(int link) {
  ucred writer{};
  socklen_t length = sizeof(writer);
  check_system(getsockopt(link, SOL_SOCKET, SO_PEERCRED, &writer, &length));
  if (writer.uid != geteuid()) throw Error("the writer belongs to another user");
}

void send_with_file(int link, std::string text, int file) {
  iovec part{text.data(), text.size()};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(file))> control{};
  const msghdr message{.msg_iov = &part,
                       .msg_iovlen = 1,
                       .msg_control = control.data(),
                       .msg_controllen = control.size()};
  auto* files = reinterpret_cast<cmsghdr*>(control.data());
  files->cmsg_len = CMSG_LEN(sizeof(file));
  files->cmsg_level = SOL_SOCKET;
  files->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(files), &file, sizeof(file));
  check_system(static_cast<int>(TEMP_FAILURE_RETRY(sendmsg(link, &message, MSG_NOSIGNAL))));
}

// The writer keeps its folder locked.
bool is_gone(const std::string& folder) {
  const int lock = open(folder.c_str(), O_RDONLY | O_CLOEXEC);
  if (lock < 0) return errno == ENOENT;
  const bool unlocked = flock(lock, LOCK_SH | LOCK_NB) == 0;
  close(lock);
  return unlocked;
}

// By a signal or a debugger. `writer` is a link to its folder in /proc, where the state follows the
// name of the program.
bool is_stopped(const std::string& folder) {
  std::string status;
  std::getline(std::ifstream(folder + "/writer/stat"), status);
  const std::string state = status.substr(status.rfind(')') + 1);
  return state.starts_with(" T") || state.starts_with(" t");
}

}  // namespace

int check_system(int result) {
  if (result < 0) throw Error(std::generic_category().message(errno));
  return result;
}

// The system keeps the file until the writer takes it, even if this process has died by then.
void hand_to_writer(const std::string& folder, int ring_file) {
  const int link = check_system(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const Rollback close_link([&] { close(link); });
  connect_in(folder, link);
  require_same_user(link);
  send_with_file(link, own_name(), ring_file);
}

bool belongs_to_another_user(const std::string& folder) {
  struct stat status{};
  return lstat(folder.c_str(), &status) == 0 && status.st_uid != geteuid();
}

// A symbolic link holds a short text without a descriptor or a block of the disk, and either may be
// what is lacking.
void leave_excuse(const std::string& folder, const char* cause) {
  std::ignore = symlink(cause, (folder + "/" + own_name() + ".excuse").c_str());
}

const char* WriterWatch::reason_to_give_up() {
  const auto now = std::chrono::steady_clock::now();
  if (now - last_look_ < kBetweenLooks) return nullptr;
  last_look_ = now;
  if (is_gone(folder_)) return "its writer is gone";
  looks_while_stopped_ = is_stopped(folder_) ? looks_while_stopped_ + 1 : 0;
  if (looks_while_stopped_ * kBetweenLooks > kPatienceWhileStopped) return "its writer was stopped";
  return ++looks_ * kBetweenLooks > kPatience ? "its writer took no row for 30 s" : nullptr;
}

}  // namespace gpuheap
