// Lets a calibration see the inputs of each matmul, and replace its matrix before it is read.
#pragma once

#include "linear.h"

namespace hloserve {

// Returns at once, unless the matrix lies in the buffer that is being watched.
void Show(const Linear& op);

}  // namespace hloserve
