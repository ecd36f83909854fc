#include "model/weights/quantizer.h"

#include <algorithm>
#include <future>
#include <mutex>

#include "base/numbers.h"
#include "device/cpu/host_limits.h"
#include "model/weights/weight_source.h"

namespace shunter {
namespace {

constexpr int64_t kMinValuesPerThread = 1 << 18;  // This many take about half a millisecond.

}  // namespace

Quantizer::Quantizer(Checkpoint& checkpoint, Format format)
    : checkpoint_(checkpoint),
      format_(format),
      cores_(format == Format::kPlain ? 1 : cpu::usable_cores()),
      buffers_(cores_) {}

Excerpt Quantizer::read(const StoredWeight& weight, const Window& part, const Window& window) {
  const int64_t block_rows = is_microscaled(format_) ? 1 : kScaleBlock;
  const int64_t block_columns = is_microscaled(format_) ? group_size(format_) : kScaleBlock;
  const Window inside{(window.first_row - part.first_row) % block_rows, window.rows,
                      window.first_column % block_columns, window.columns};
  Window blocks{.first_row = window.first_row - inside.first_row,
                .first_column = window.first_column - inside.first_column};
  blocks.rows = std::min(round_up(inside.first_row + inside.rows, block_rows),
                         part.first_row + part.rows - blocks.first_row);
  blocks.columns = std::min(round_up(inside.first_column + inside.columns, block_columns),
                            part.columns - blocks.first_column);

  Excerpt excerpt{Quantized::in(quantized_, format_, blocks.rows, blocks.columns), inside};
  if (format_ == Format::kNvFp4) {
    float shared_peak = 0;
    for (const std::string& name : sharing_global_scale(weight.values().name))
      shared_peak = std::max(shared_peak, peak(name, window.first_row / weight.height()));
    excerpt.matrix.global_scale = global_scale_for(shared_peak);
    excerpt.row_scale = 1 / excerpt.matrix.global_scale;
  }
  parallel_for_rows(weight, blocks, [&](const Tensor& values, const Origin& origin) {
    const Excerpt run{excerpt.matrix, {origin.row - blocks.first_row, values.size(0), 0, blocks.columns}};
    quantize(values, origin, {format_, run.values(), run.scales(), excerpt.matrix.global_scale});
  });
  return excerpt;
}

void Quantizer::parallel_for_rows(const StoredWeight& weight, const Window& window, const Task& task) {
  const std::string label = weight.values().label();
  const bool is_plain = weight.format() == Format::kPlain;
  decoded_.resize(is_plain ? 0 : window.rows * window.columns);
  const int64_t each = round_up(
      std::max(ceil_div(window.rows, cores_), ceil_div(kMinValuesPerThread, window.columns)), kScaleBlock);
  const auto run_from = [&](int64_t done) {
    const int64_t rows = std::min(each, window.rows - done);
    const Excerpt stored = weight.read({window.first_row + done, rows, window.first_column, window.columns},
                                       buffers_[done / each]);
    const Tensor values = is_plain
                              ? stored.values()
                              : Tensor(&decoded_[done * window.columns], DType::kF32, {rows, window.columns});
    if (!is_plain) decode(stored.matrix, values, stored.window.first_row, stored.window.first_column);
    task(values, {label, window.first_row + done, window.first_column});
  };
  std::vector<std::future<void>> others;
  for (int64_t done = each; done < window.rows; done += each)
    others.push_back(std::async(std::launch::async, run_from, done));
  run_from(0);
  for (std::future<void>& other : others) other.get();
}

float Quantizer::peak(const std::string& name, int64_t expert) {
  const StoredTensor* tensor = checkpoint_.find(name);
  if (tensor == nullptr) return 0;
  if (const auto known = peaks_.find({name, expert}); known != peaks_.end()) return known->second;
  const StoredWeight weight(checkpoint_, name, tensor->shape, Format::kPlain);
  const int64_t columns = weight.shape()[-1];
  const int64_t end = (expert + 1) * weight.height();
  float largest = 0;
  std::mutex mutex;
  for (int64_t row = expert * weight.height(); row < end; row += chunk_rows(columns)) {
    const Window window{row, std::min(chunk_rows(columns), end - row), 0, columns};
    parallel_for_rows(weight, window, [&](const Tensor& values, const Origin& origin) {
      const float own = peak_of(values, origin);
      const std::scoped_lock lock(mutex);
      largest = std::max(largest, own);
    });
  }
  return peaks_[{name, expert}] = largest;
}

}  // namespace shunter
