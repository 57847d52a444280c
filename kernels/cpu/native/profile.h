// Time by kernel, gathered only while Python asks for it.
#pragma once

#include <atomic>
#include <chrono>
#include <string_view>

namespace hloserve {

// Of weights and KV, by all kernels since the start.
inline std::atomic<int64_t> bytes_read = 0;

class ProfileScope {
 public:
  explicit ProfileScope(std::string_view label);
  ~ProfileScope();

 private:
  std::string_view label_;
  std::chrono::steady_clock::time_point start_;
};

}  // namespace hloserve
