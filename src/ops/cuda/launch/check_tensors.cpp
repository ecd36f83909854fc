#include "ops/cuda/launch/check_tensors.h"

#include "base/log.h"
#include "device/cuda/hung_gpu.h"
#include "ops/elementwise.h"

namespace shunter::cuda {

Tensor CheckTensors::zeros(DType dtype, const Shape& shape) {
  return {memory_.emplace_back(device_.allocate(shape.elements() * size_of(dtype))).get(), dtype, shape};
}

Tensor CheckTensors::fill(const Tensor& tensor, float mean, float deviation) {
  if (tensor) fill_random(queue_, {.out = tensor, .seed = ++seed_, .mean = mean, .deviation = deviation});
  return tensor;
}

void CheckTensors::wait() {
  const Deadline deadline(Seconds{30});
  try {
    stream_.synchronize(deadline);
  } catch (const Error& error) {
    if (!deadline.passed()) throw;
    report_hung_gpu();
    // Should another destructor wait for the kernel after all, this line is all that the operator gets.
    log_warning("a self-check of the GPU's kernels failed: ", error.what(),
                "; SHUNTER_KERNELS=portable skips it");
    throw;
  }
}

std::vector<float> CheckTensors::download(const Tensor& tensor) {
  std::vector<std::byte> bytes(tensor.bytes());
  wait();  // A copy would block for ever behind a kernel that hangs.
  stream_.copy(bytes.data(), tensor.data(), tensor.bytes());
  wait();
  std::vector<float> values(tensor.shape().elements());
  convert(bytes.data(), tensor.dtype(), values.data(), DType::kF32, std::ssize(values));
  return values;
}

bool rows_agree(std::span<const float> got, std::span<const float> wanted, int64_t width, double tolerance) {
  for (int64_t first = 0; first < std::ssize(wanted); first += width) {
    double error = 0;
    double length = 0;
    for (int64_t i = first; i < first + width; ++i) {
      error += double{got[i] - wanted[i]} * (got[i] - wanted[i]);
      length += double{wanted[i]} * wanted[i];
    }
    if (!(error < tolerance * tolerance * length)) return false;
  }
  return true;
}

}  // namespace shunter::cuda
