// What the kernels ask of Linux and of the processor.
#pragma once

#include <cstddef>
#include <cstdint>

namespace hloserve {

// Zeroes memory without touching it, and asks for huge pages when it is first written.
void ZeroLazily(uint8_t* data, size_t size);

}  // namespace hloserve
