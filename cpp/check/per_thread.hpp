#pragma once

#include <pthread.h>

namespace gpuheap {

// A value for each thread. A `thread_local` one would be destroyed before the program's exit
// handlers and static destructors, which may still call CUDA. Declare it at namespace scope.
template <class Value>
class PerThread {
 public:
  PerThread() {
    pthread_key_create(&key_, [](void* value) { delete static_cast<Value*>(value); });
  }

  Value& operator*() const {
    void* value = pthread_getspecific(key_);
    if (value == nullptr) pthread_setspecific(key_, value = new Value);
    return *static_cast<Value*>(value);
  }
  Value* operator->() const { return &**this; }

 private:
  pthread_key_t key_{};
};

}  // namespace gpuheap
