#pragma once

// A job's dealings with the process that writes its trace, all through the writer's folder.
// gpuheap/_recording/writer/arrivals.py is the other side.

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <chrono>
#include <fstream>
#include <system_error>
#include <tuple>

#include "base/error.hpp"
#include "base/process_label.hpp"
#include "base/sockets.hpp"

namespace gpuheap {

inline constexpr std::chrono::seconds kPatienceWithWriter{30};

// Returns what a system call has returned, or throws the text of `errno` if that is negative.
inline int check_system(int result) {
  if (result < 0) throw Error(std::generic_category().message(errno));
  return result;
}

inline std::string name_for_writer() {
  return process_label() + "-parent" + std::to_string(getppid());
}

// Throws unless the writer is there, and is this user's. The system keeps the file until the writer
// takes it, even if this process has died by then.
inline void hand_to_writer(const std::string& folder, int ring_file) {
  const int link = check_system(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const Rollback close_link([&] { close(link); });
  // The path of a socket has at most 107 bytes, and that of the temporary folder may be longer.
  const int place = check_system(open(folder.c_str(), O_PATH | O_CLOEXEC));
  const Rollback close_place([&] { close(place); });
  sockaddr_un address{.sun_family = AF_UNIX};
  const std::string path = "/proc/self/fd/" + std::to_string(place) + "/socket";
  path.copy(address.sun_path, sizeof(address.sun_path) - 1);
  const timeval patience{.tv_sec = kPatienceWithWriter.count()};
  check_system(setsockopt(link, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience)));
  const auto* generic = reinterpret_cast<const sockaddr*>(&address);
  check_system(static_cast<int>(TEMP_FAILURE_RETRY(connect(link, generic, sizeof(address)))));
  // Once a writer has removed its folder, anybody can make one of that name.
  if (peer_of(link).uid != geteuid()) throw Error("the writer belongs to another user");
  check_system(send_with_files(link, name_for_writer(), {&ring_file, 1}));
}

inline bool belongs_to_another_user(const std::string& folder) {
  struct stat status{};
  return lstat(folder.c_str(), &status) == 0 && status.st_uid != geteuid();
}

// Tells the writer why this process cannot be recorded, so that its trace can say so. A symbolic
// link holds a short text without a descriptor or a block of the disk, and either may be lacking.
inline void leave_excuse(const std::string& folder, const char* cause) {
  std::ignore = symlink(cause, (folder + "/" + name_for_writer() + ".excuse").c_str());
}

// Judges, during one wait, whether the writer is still worth waiting for. Patience is counted in
// looks and not by a clock, because a scheduler may suspend a job and its writer together for
// hours.
class WriterWatch {
 public:
  explicit WriterWatch(const std::string& folder) : folder_(folder) {}

  // Null while it is. The caller pauses between calls.
  const char* reason_to_give_up() {
    constexpr std::chrono::milliseconds kBetweenLooks{20};
    constexpr std::chrono::seconds kWhileStopped{1};
    const auto now = std::chrono::steady_clock::now();
    if (now - last_look_ < kBetweenLooks) return nullptr;
    last_look_ = now;
    if (is_gone()) return "its writer is gone";
    looks_while_stopped_ = is_stopped() ? looks_while_stopped_ + 1 : 0;
    if (looks_while_stopped_ * kBetweenLooks > kWhileStopped) return "its writer was stopped";
    if (++looks_ * kBetweenLooks > kPatienceWithWriter) return "its writer took no row for 30 s";
    return nullptr;
  }

 private:
  // The writer keeps its folder locked.
  [[nodiscard]] bool is_gone() const {
    const int lock = open(folder_.c_str(), O_RDONLY | O_CLOEXEC);
    if (lock < 0) return errno == ENOENT;
    const bool unlocked = flock(lock, LOCK_SH | LOCK_NB) == 0;
    close(lock);
    return unlocked;
  }

  // By a signal or a debugger. `writer` is a link to its folder in /proc, where the state follows
  // the name of the program.
  [[nodiscard]] bool is_stopped() const {
    std::string status;
    std::getline(std::ifstream(folder_ + "/writer/stat"), status);
    const std::string state = status.substr(status.rfind(')') + 1);
    return state.starts_with(" T") || state.starts_with(" t");
  }

  const std::string& folder_;
  std::chrono::steady_clock::time_point last_look_ = std::chrono::steady_clock::now();
  int looks_ = 0;
  int looks_while_stopped_ = 0;
};

}  // namespace gpuheap
