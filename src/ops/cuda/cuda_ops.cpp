#include "ops/cuda/cuda_ops.h"

#include <algorithm>

#include "device/cuda/built_for.h"
#include "ops/attention_backend.h"
#include "ops/cuda/attention/compressor/compressor.h"
#include "ops/cuda/attention/mla/mla_form.h"
#include "ops/cuda/attention/sparse/sparse_attention.h"
#include "ops/cuda/blackwell_attention.h"
#include "ops/cuda/elementwise/hyper_connections.h"
#include "ops/cuda/gemm/selector/selector.h"
#include "ops/cuda/indexer/indexer.h"
#include "ops/cuda/sampling/drafts.h"
#include "ops/cuda_support.h"
#include "ops/gdn.h"

namespace shunter::cuda {
namespace {

class CudaOps final : public Ops, public AttentionChoice {
 public:
  CudaOps(CudaDevice& device, CudaStream& stream, KernelSet kernels)
      : stream_(stream),
        sm_count_(device.processors()),
        shared_(device.is_shared()),
        attention_scratch_(
            device.allocate(std::max({gqa_decode_scratch_bytes(sm_count_), mla_scratch_bytes(sm_count_),
                                      sparse_attention_scratch_bytes(sm_count_)}))),
        sample_scratch_(device.allocate(sample_scratch_bytes(sm_count_, shared_))),
        gemms_(device, stream, queue(), kernels),
        kernels_(kernels),
        has_sm90_attention_(gemms_.has_sm90_kernels()),
        blackwell_attention_(device, stream, queue()) {
    for (const ModuleMarker& marker : module_markers()) {
      if (std::ranges::count(marker.architectures, static_cast<int>(device.architecture())) > 0)
        load_module_of(marker.kernel);
    }
  }

  void require_support(const ModelShape& shape) const override { require_within_limits(shape); }

  void prepare_attention(const ModelShape& shape, AttentionBackend backend) override {
    const bool is_auto = backend == AttentionBackend::kAuto;
    has_sm90_attention_ = is_auto && gemms_.has_sm90_kernels();
    const bool wants_cudnn = is_auto ? !has_sm90_attention_ && kernels_ != KernelSet::kPortable && !shared_
                                     : backend == AttentionBackend::kCudnn;
    wants_cudnn ? blackwell_attention_.start_cudnn(shape) : blackwell_attention_.stop_cudnn();
  }
  [[nodiscard]] std::string attention_path() const override {
    return has_sm90_attention_ ? "sm90" : blackwell_attention_.path();
  }

  [[nodiscard]] GemmChoice select_gemm(const GemmQuery& query) const override { return gemms_.select(query); }
  [[nodiscard]] bool expands_mla(const MlaQuery& query) const override {
    return expanding_is_faster(query, sm_count_, has_sm90_attention_);
  }

  // Blackwell's tensor cores read weights as they are stored.
  void repack(const Matrix& weight) override {
    if constexpr (kBuiltForHopper) {
      if (gemms_.has_sm90_kernels()) cuda::repack(queue(), weight);
    }
  }
  void copy_words(const CopyWords& op) override {
    // Between two kernels, a small copy takes less time as a third than it does on a copy engine.
    constexpr int64_t kMostKernelBytes = 64 << 10;
    shared_ || op.bytes <= kMostKernelBytes ? cuda::copy_words(queue(), op)
                                            : stream_.copy(op.to, op.from, op.bytes);
  }
  void locate_tokens(const LocateTokens& op) override { cuda::locate_tokens(queue(), op); }
  void gather_rows(const GatherRows& op) override { cuda::gather_rows(queue(), op); }
  void add_rms_norm(const AddRmsNorm& op) override { cuda::add_rms_norm(queue(), op); }
  void hyper_connect(const HyperConnect& op) override { cuda::hyper_connect(queue(), op); }
  void gate_rows(const GateRows& op) override { cuda::gate_rows(queue(), op); }
  void resume_spans(const ResumeSpans& op) override { cuda::resume_spans(queue(), op); }
  void accept_drafts(const AcceptDrafts& op) override { cuda::accept_drafts(queue(), op); }
  void ngram_drafts(const NgramDrafts& op) override { cuda::ngram_drafts(queue(), op); }
  void save_states(const SaveStates& op) override { cuda::save_states(queue(), op); }
  void quantize(const Quantize& op) override { cuda::quantize(queue(), op); }
  void gemm(const Gemm& op) override { gemms_.run(op); }
  void fused_gemv(const FusedGemv& op) override { gemms_.run(op); }
  void fused_moe(const FusedMoe& op) override {
    if constexpr (kBuiltForHopper) cuda::fused_moe(queue(), op);
  }
  void route(const Route& op) override { cuda::route(queue(), op); }
  void list_groups(const ListGroups& op) override { cuda::list_groups(queue(), op); }
  void rotary_table(const RotaryTable& op) override { cuda::rotary_table(queue(), op); }
  void rope_and_cache(const RopeAndCache& op) override { cuda::rope_and_cache(queue(), op); }
  void mla_rope_and_cache(const MlaRopeAndCache& op) override { cuda::mla_rope_and_cache(queue(), op); }
  void split_queries(const SplitQueries& op) override { cuda::split_queries(queue(), op); }
  void mla(const Mla& op) override {
    if constexpr (kBuiltForHopper) {
      if (has_sm90_attention_) return cuda::mla(queue(), op, attention_scratch_.get());
    }
    mla_portable(queue(), op, attention_scratch_.get());
  }
  void compress_and_cache(const CompressAndCache& op) override { cuda::compress_and_cache(queue(), op); }
  void gather_latents(const GatherLatents& op) override { cuda::gather_latents(queue(), op); }
  void expanded_mla(const ExpandedMla& op) override {
    if constexpr (kBuiltForHopper) {
      if (has_sm90_attention_) return cuda::expanded_mla(queue(), op);
    }
    blackwell_attention_.expanded_mla(op);
  }
  void sparse_attention(const SparseAttention& op) override {
    if constexpr (kBuiltForHopper) {
      if (has_sm90_attention_) return cuda::sparse_attention(queue(), op, attention_scratch_.get());
    }
    sparse_attention_portable(queue(), op, attention_scratch_.get());
  }
  void select_keys(const SelectKeys& op) override { cuda::select_keys(queue(), op, has_sm90_attention_); }
  void gather_lists(const GatherLists& op) override { cuda::gather_lists(queue(), op); }
  void fetch_masks(const FetchMasks& op) override { cuda::fetch_masks(queue(), op); }
  void sample(const Sample& op) override { cuda::sample(queue(), op, sample_scratch_.get(), shared_); }
  void fill_random(const FillRandom& op) override { cuda::fill_random(queue(), op); }
  void read_through(const Tensor& memory) override { cuda::read_through(queue(), memory); }

  void gqa(const Gqa& op) override {
    const Batch& batch = op.batch;
    if (batch.decode_count > 0) gqa_decode(queue(), op, attention_scratch_.get());
    if (batch.decode_count == batch.span_count()) return;
    bool has_quantized = false;
    if (!has_sm90_attention_) {
      has_quantized = blackwell_attention_.gqa_prefill(op);
    } else if constexpr (kBuiltForHopper) {
      has_quantized = gqa_prefill(queue(), op);
    }
    if (!op.quantized || has_quantized) return;
    const int64_t first = int64_t{batch.decode_count} * batch.decode_width;
    const auto rest = [&](const Tensor& rows) { return rows.slice(0, first, batch.token_count - first); };
    quantize({rest(op.out), {rest(op.quantized.values), rest(op.quantized.scales)}});
  }

  void gated_delta_rule(const GatedDeltaRule& op) override {
    if (op.batch.decode_count > 0) gdn_decode(queue(), op);
    if (op.batch.decode_count < op.batch.spans.size(0)) gdn_prefill(queue(), op, gemms_.has_sm90_kernels());
  }

 private:
  [[nodiscard]] Queue queue() const { return {stream_.handle(), sm_count_, stream_.abort_flag()}; }

  CudaStream& stream_;
  int sm_count_;
  bool shared_;
  Memory attention_scratch_;
  Memory sample_scratch_;
  GemmSelector gemms_;
  KernelSet kernels_;
  bool has_sm90_attention_;
  BlackwellAttention blackwell_attention_;
};

}  // namespace

std::vector<ModuleMarker>& module_markers() {
  static std::vector<ModuleMarker> markers;
  return markers;
}

std::unique_ptr<Ops> create_ops(Device& device, Stream& stream, KernelSet kernels) {
  return std::make_unique<CudaOps>(dynamic_cast<CudaDevice&>(device), dynamic_cast<CudaStream&>(stream),
                                   kernels);
}

}  // namespace shunter::cuda
