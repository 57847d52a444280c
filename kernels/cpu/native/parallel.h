// Loops that run on several threads, and the memory that each thread works in.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>

namespace hloserve {

constexpr int kMaxThreads = 512;

void RunParallel(int threads, int64_t count, void (*run)(const void*, int64_t),
                 const void* closure);

// What the loops that a thread started have offered to other threads, while `is_on`.
struct Tally {
  bool is_on = false;
  int64_t most_tasks = 0;  // of one loop
  double seconds = 0;
};
inline thread_local Tally tally;

// Loops that are started while this is set have workers of their own, which the system lets share
// the cores. So no step waits for the long loops of an image.
inline thread_local bool is_background = false;

// Calls `body(i)` for each i below `count`, and returns when all have ended. Thread t starts on the
// t-th of `threads` equal runs of indices, in order, and then helps the others. `body` must not
// throw. Subnormals are flushed on every thread, so which one runs an index never shows.
template <class Body>
void ParallelFor(int threads, int64_t count, const Body& body) {
  auto run = [](const void* closure, int64_t i) { (*static_cast<const Body*>(closure))(i); };
  RunParallel(threads, count, run, &body);
}

// Names the memory that the next loop but one will read, in equal shares. Decoding is bound by
// memory, so idle workers fetch it into cache while the caller is busy in XLA or in Python.
void ReadAhead(const void* start, int64_t size);

// Waking threads costs about as much as touching this many values.
inline int ThreadsFor(int threads, int64_t values) { return values < 16384 ? 1 : threads; }

// Aligned, uninitialised memory that only grows. Declare it thread_local.
class Scratch {
 public:
  template <class T>
  T* Get(size_t count) {
    if (count * sizeof(T) > size_) {
      size_ = count * sizeof(T) * 5 / 4;
      memory_.reset(::operator new(size_, kAlignment));
    }
    return static_cast<T*>(memory_.get());
  }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(void* memory) const { ::operator delete(memory, kAlignment); }
  };
  std::unique_ptr<void, Free> memory_;
  size_t size_ = 0;
};

}  // namespace hloserve
