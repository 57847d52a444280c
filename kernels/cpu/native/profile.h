// Time by kernel, gathered only while Python asks for it.
#pragma once

#include <chrono>
#include <string_view>

namespace hloserve {

class ProfileScope {
 public:
  explicit ProfileScope(std::string_view label);
  ~ProfileScope();

 private:
  std::string_view label_;
  std::chrono::steady_clock::time_point start_;
};

}  // namespace hloserve
