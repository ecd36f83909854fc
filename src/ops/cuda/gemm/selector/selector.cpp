#include "ops/cuda/gemm/selector/selector.h"

#include "base/format_names.h"
#include "base/log.h"
#include "device/cuda/built_for.h"
#include "ops/cuda/gemm/sm100/cutlass_weight_only.h"
#include "ops/cuda/gemm/sm100/self_check.h"

namespace shunter::cuda {
namespace {

/// 592 MiB on a B200, which takes 60,000 rows of Qwen3-235B's experts in one pass.
constexpr int64_t kWorkspaceBytesOfSm = 4 << 20;
/// So small that tests take several passes.
constexpr int64_t kStandInBytesOfSm = 256 << 10;
/// The mean rows of a group, up to which the skinny kernel takes a weight-only projection. It reads a 4-bit
/// weight once for each 16 rows, and dequantising moves nine times the weight's bytes. This is an estimate,
/// not a measurement.
constexpr int kMostSkinnyWeightOnlyRows = 64;

}  // namespace

Projector::Projector(CudaDevice& device, Stream& stream, const Queue& queue, KernelSet kernels)
    : queue_(queue), uses_hopper_kernels_(uses_hopper_kernels(device, kernels)) {
  if constexpr (kBuiltForHopper) {
    if (uses_hopper_kernels_) workspace_memory_ = device.allocate(swap_ab_workspace_bytes(queue.sm_count));
  }
  if (uses_hopper_kernels_ || kernels == KernelSet::kPortable) return;
  const bool stands_in = device.architecture() != Architecture::kBlackwell;
  const int64_t bytes =
      kGroupedGemmBytes + queue.sm_count * (stands_in ? kStandInBytesOfSm : kWorkspaceBytesOfSm);
  workspace_memory_ = device.allocate(bytes);
  workspace_ = {workspace_memory_.get(), DType::kU8, {bytes}};
  if (stands_in) {
    multipliers_.fill(reference_grouped_gemm);
  } else {
    choose_blackwell_multipliers(device, stream);
  }
}

void Projector::choose_blackwell_multipliers(Device& device, Stream& stream) {
  if constexpr (kBuiltForBlackwell) {
    multipliers_ = {sm100_grouped_gemm<Format::kPlain>, sm100_grouped_gemm<Format::kBlockFp8>,
                    sm100_grouped_gemm<Format::kMxFp8>, sm100_grouped_gemm<Format::kMxFp4>,
                    sm100_grouped_gemm<Format::kNvFp4>};
  }
  for (size_t i = 0; i < multipliers_.size(); ++i) {
    const auto format = static_cast<Format>(i);
    const std::string kernel = text("Blackwell's GEMM for ", format, " weights");
    try {
      if (passes_self_check(multipliers_.at(i), format, device, stream, queue_, workspace_)) continue;
    } catch (const Error& error) {
      // After a fault or a hang, this process can no longer use the GPU.
      throw Error(text(kernel, " failed its self-check: ", error.what(),
                       "; SHUNTER_KERNELS=portable serves without it"));
    }
    log_warning(kernel, " disagrees with its reference, so a slower kernel takes its place");
    multipliers_.at(i) = nullptr;
  }
}

Format Projector::input_format(const Matrix& weight, int64_t rows) const {
  const Format format = weight.format();
  const bool can_quantize =
      uses_hopper_kernels_ ? format == Format::kBlockFp8 : multiplier_for(format) != nullptr;
  return can_quantize && !weight.weight_only && wants_tiles(weight.values, rows) ? format : Format::kPlain;
}

bool Projector::wants_tiles(const Tensor& weight, int64_t rows) const {
  return has_many_rows(weight, rows, queue_.sm_count) ||
         (uses_hopper_kernels_ && fills_slim_blocks(weight, rows, queue_.sm_count));
}

// Blackwell's tensor cores read weights as they are stored.
void Projector::repack(const Matrix& weight) const {
  if constexpr (kBuiltForHopper) {
    if (uses_hopper_kernels_) cuda::repack(queue_, weight);
  }
}

void Projector::project(const Gemm& op) const {
  GemmArgs gemm = describe(op);
  gemm.is_repacked = uses_hopper_kernels_;
  if (gemm.rows == 0 || gemm.group_count == 0) return;
  const bool is_quantized = gemm.input_format != Format::kPlain;
  const bool is_large = gemm.format == Format::kBlockFp8
                            ? is_quantized
                            : is_quantized || wants_tiles(op.weight.values, gemm.expected_rows);
  if (uses_hopper_kernels_) return project_on_hopper(gemm, is_large);

  // A router's logits are few, and keep the precision of float32.
  const bool is_router = !is_quantized && gemm.out_type == DType::kF32 && gemm.n <= kMaxExperts;
  const bool weight_only = op.weight.weight_only && !is_quantized;
  const GroupedGemm multiply = multiplier_for(weight_only ? Format::kPlain : gemm.format);
  if (is_large && !is_router && multiply != nullptr) {
    if (!weight_only) return cutlass_gemm(queue_, gemm, multiply, workspace_);
    if (gemm.expected_rows > kMostSkinnyWeightOnlyRows * gemm.group_count)
      return cutlass_weight_only_gemm(queue_, gemm, multiply, workspace_);
  }
  require(!is_quantized, "the portable kernels take no input in ", gemm.input_format);
  mma_gemm(queue_, gemm, mma_config(gemm, queue_.sm_count));
}

void Projector::project_on_hopper(const GemmArgs& gemm, bool has_many_rows) const {
  require(!is_microscaled(gemm.input_format), "Hopper's kernels take no input in ", gemm.input_format);
  if constexpr (kBuiltForHopper) {
    if (is_microscaled(gemm.format)) {
      const int tokens = plan_tile_tokens(gemm, queue_.sm_count);
      if (tokens > 0) return microscaled_gemm(queue_, gemm, tokens);
    } else if (has_many_rows) {
      if (has_slim_groups(gemm, queue_.sm_count))
        return swap_ab_gemm(queue_, gemm, plan_slim_parts(gemm, queue_.sm_count), workspace_memory_.get());
      return sm90_gemm(queue_, gemm, plan_panels(gemm, queue_.sm_count));
    }
  }
  mma_gemm(queue_, gemm, mma_config(gemm, queue_.sm_count));
}

}  // namespace shunter::cuda
