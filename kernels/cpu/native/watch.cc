#include "watch.h"

#include <atomic>

#include "export.h"

namespace hloserve {
namespace {

// Returns whether the step is to go on.
using Watcher = int64_t (*)(const Linear* op, const Matrix* matrix, int64_t rows);

struct Watch {
  uintptr_t start, size;
  Watcher watcher;
};
std::atomic<const Watch*> current = nullptr;

}  // namespace

void Show(const Linear& op) {
  const Watch* watch = current.load();
  if (watch && reinterpret_cast<uintptr_t>(&op.matrix) - watch->start < watch->size) {
    Require(watch->watcher(&op, &op.matrix, op.rows), "the calibration was stopped");
  }
}

// A size of zero ends it. Another session's step may still be reading the last, so none is freed.
HLOSERVE_EXPORT int64_t hloserve_watch(uintptr_t start, uintptr_t size, Watcher watcher) {
  current = size ? new Watch{start, size, watcher} : nullptr;
  return 0;
}

// Writes the rows that the matrix is about to multiply, `stride` apart.
HLOSERVE_EXPORT int64_t hloserve_read_inputs(const Linear* op, float* out, int64_t stride) {
  for (int64_t row = 0; row < op->rows; ++row) op->CopyInput(row, out + row * stride);
  return 0;
}

}  // namespace hloserve
