#pragma once

// A job's dealings with the process that writes its trace, all through the writer's folder.
// gpuheap/_recording/writer/arrivals.py is the other side.

#include <chrono>
#include <string>

namespace gpuheap {

// Returns what a system call has returned, or throws the text of `errno` if that is negative.
int check_system(int result);

// Throws unless the writer is there, and is this user's.
void hand_to_writer(const std::string& folder, int ring_file);

bool belongs_to_another_user(const std::string& folder);

// Tells the writer why this process cannot be recorded, so that its trace can say so.
void leave_excuse(const std::string& folder, const char* cause);

// Judges, during one wait, whether the writer is still worth waiting for.
class WriterWatch {
 public:
  explicit WriterWatch(const std::string& folder) : folder_(folder) {}

  // Null while it is. The caller pauses between calls.
  const char* reason_to_give_up();

 private:
  const std::string& folder_;
  std::chrono::steady_clock::time_point last_look_ = std::chrono::steady_clock::now();
  int looks_ = 0;
  int looks_while_stopped_ = 0;
};

}  // namespace gpuheap
