#include "ops/cpu/cpu_ops.h"

#include <cstring>

#include "base/check.h"
#include "device/cpu/cpu_stream.h"
#include "ops/cpu/kernels.h"

namespace shunter::cpu {
namespace {

class CpuOps final : public Ops {
 public:
  explicit CpuOps(ThreadPool& pool) : workers_(pool) {}

  void require_support(const ModelShape& shape) const override {
    require<InvalidInput>(shape.activations == DType::kBF16 || shape.activations == DType::kF32,
                          "the CPU back end needs BF16 or F32 activations, but got ", shape.activations);
    require<InvalidInput>(shape.head_dim % 2 == 0, "head_dim must be even, but is ", shape.head_dim);
  }

  // Products are in float32 either way, so quantising the input would only lose accuracy.

  void copy_words(const CopyWords& op) override { std::memcpy(op.to, op.from, op.bytes); }
  void locate_tokens(const LocateTokens& op) override { cpu::locate_tokens(op); }
  void gather_rows(const GatherRows& op) override { cpu::gather_rows(workers_, op); }
  void add_rms_norm(const AddRmsNorm& op) override { cpu::add_rms_norm(workers_, op); }
  void gate_rows(const GateRows& op) override { cpu::gate_rows(workers_, op); }
  void quantize(const Quantize& op) override { cpu::quantize(workers_, op); }
  void project(const Project& op) override { cpu::project(workers_, op); }
  void project_few(const ProjectFew& op) override { cpu::project_few(workers_, op); }
  void mix_experts(const MixExperts& op) override { cpu::mix_experts(workers_, op); }
  void route(const Route& op) override { cpu::route(workers_, op); }
  void list_groups(const ListGroups& op) override { cpu::list_groups(op); }
  void rotary_table(const RotaryTable& op) override { cpu::rotary_table(workers_, op); }
  void rotate_and_cache(const RotateAndCache& op) override { cpu::rotate_and_cache(workers_, op); }
  void attend(const Attend& op) override { cpu::attend(workers_, op); }
  void cache_latents(const CacheLatents& op) override { cpu::cache_latents(workers_, op); }
  void split_queries(const SplitQueries& op) override { cpu::split_queries(workers_, op); }
  void attend_latent(const AttendLatent& op) override { cpu::attend_latent(workers_, op); }
  void delta_rule(const DeltaRule& op) override { cpu::delta_rule(workers_, op); }
  void sample(const Sample& op) override { cpu::sample(workers_, op); }
  void fill_random(const FillRandom& op) override { cpu::fill_random(workers_, op); }
  void read_through(const Tensor& memory) override { cpu::read_through(workers_, memory); }

  void resume_spans(const ResumeSpans& op) override {
    for (int index = 0; index < op.batch.decode_count; ++index)
      resume(op.batch.spans.data<Span>()[index], op.standings.data<Standing>());
  }

  void accept_drafts(const AcceptDrafts& op) override {
    const Acceptance acceptance(op);
    for (int index = 0; index < acceptance.span_count(); ++index) acceptance.settle(index);
  }

 private:
  Workers workers_;
};

}  // namespace

std::unique_ptr<Ops> create_ops(Stream& stream) {
  return std::make_unique<CpuOps>(dynamic_cast<CpuStream&>(stream).pool());
}

}  // namespace shunter::cpu
