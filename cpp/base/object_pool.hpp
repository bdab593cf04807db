#pragma once

#include <deque>
#include <vector>

namespace gpuheap {

// Recycles metadata records. Their addresses are stable, and all of them die with the pool.
template <class Object>
class ObjectPool {
 public:
  Object& create() {
    if (spare_.empty()) return objects_.emplace_back();
    Object& object = *spare_.back();
    spare_.pop_back();
    return object;
  }

  void destroy(Object& object) {
    object = Object{};
    spare_.push_back(&object);
  }

  [[nodiscard]] std::size_t in_use() const { return objects_.size() - spare_.size(); }

 private:
  std::deque<Object> objects_;
  std::vector<Object*> spare_;
};

}  // namespace gpuheap
