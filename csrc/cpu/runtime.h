// Scratch memory and threads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <new>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
inline int thread_number() { return omp_get_thread_num(); }
#else
inline int thread_number() { return 0; }
#endif

// Aligned and uninitialised.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count) : data_(static_cast<T*>(::operator new(count * sizeof(T), kAlignment))) {}
  operator T*() const { return data_.get(); }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(T* data) const { ::operator delete(data, kAlignment); }
  };
  std::unique_ptr<T, Free> data_;
};

// Made before a parallel region starts, because an exception cannot leave one.
template <class Worker, class... Args>
std::vector<Worker> one_a_thread(int threads, const Args&... args) {
  std::vector<Worker> workers;
  workers.reserve(threads);
  for (int t = 0; t < threads; ++t) workers.emplace_back(args...);
  return workers;
}

// The start of `part` when `count` items are split evenly into `parts`.
inline int64_t share(int64_t count, int64_t part, int64_t parts) { return count * part / parts; }

// An exported function's result: 0, or 1 when memory ran out.
template <class Body>
int status_of(Body body) {
  try {
    body();
    return 0;
  } catch (const std::bad_alloc&) {
    return 1;
  }
}
