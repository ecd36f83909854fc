// The fused GEMV and fused MoE. A CPU has no launches to save, so it runs their parts in turn.

#include <algorithm>
#include <vector>

#include "ops/cpu/kernels.h"

namespace shunter::cpu {
namespace {

class Temporaries {
 public:
  Tensor take(DType dtype, const Shape& shape) {
    return {memory_.emplace_back(shape.elements() * size_of(dtype)).data(), dtype, shape};
  }

 private:
  std::vector<std::vector<std::byte>> memory_;
};

Tensor normalized(Workers& workers, const GemvInput& input, Temporaries& temporaries) {
  if (!input.norm) return input.rows;
  const Tensor out = temporaries.take(input.rows.dtype(), input.rows.shape());
  add_rms_norm(workers, {.residual = input.rows, .weight = input.norm, .epsilon = input.epsilon, .out = out});
  return out;
}

/// Writes `op.out` from `op.input`. The grouping's gather applies before the MLP, and its scatter after.
void run_mlp(Workers& workers, const GatedWeights& weights, const Gemm& op, const Tensor& inner) {
  const Grouping& grouping = op.grouping;
  cpu::gemm(workers, {.input = op.input,
                      .weight = weights.gate,
                      .up = weights.up,
                      .grouping = {.groups = grouping.groups, .input_rows = grouping.input_rows},
                      .out = {inner},
                      .swiglu_limit = weights.swiglu_limit});
  cpu::gemm(workers, {.input = {inner},
                      .weight = weights.down,
                      .grouping = {.groups = grouping.groups, .output_rows = grouping.output_rows},
                      .out = op.out});
}

}  // namespace

void fused_gemv(Workers& workers, const FusedGemv& op) {
  Temporaries temporaries;
  const Tensor input = normalized(workers, op.input, temporaries);
  const Tensor products = temporaries.take(op.out.rows.dtype(), op.out.rows.shape());
  gemm(workers, {.input = {input}, .weight = op.weight, .out = {products}});
  if (op.side) gemm(workers, {.input = {input}, .weight = op.side, .out = {op.side_out}});
  store_update(workers, {.rows = products}, op.out);
}

void fused_moe(Workers& workers, const FusedMoe& op) {
  Temporaries temporaries;
  const Tensor input = normalized(workers, op.input, temporaries);
  const int64_t tokens = input.size(0);
  const int64_t pairs = op.route.experts.shape().elements();
  Route routes = op.route;
  routes.groups =
      temporaries.take(DType::kI32, {std::min<int64_t>(routes.local_count(), pairs), kWords<ExpertGroup>});
  routes.row_tokens = temporaries.take(DType::kI32, {pairs});
  routes.row_pairs = temporaries.take(DType::kI32, {pairs});
  route(workers, routes);

  Update update{.rows = temporaries.take(input.dtype(), {pairs, input.size(1)}), .weights = routes.weights};
  run_mlp(workers, op.experts,
          {.input = {input},
           .grouping = {routes.groups, routes.row_tokens, routes.row_pairs},
           .out = {update.rows}},
          op.inner.first(pairs));
  if (op.shared.gate) {
    update.shared = temporaries.take(input.dtype(), input.shape());
    run_mlp(workers, op.shared, {.input = {input}, .out = {update.shared}},
            temporaries.take(input.dtype(), {tokens, op.shared.down.columns()}));
    if (op.shared_gate) gate_rows(workers, {.rows = update.shared, .gates = input, .weight = op.shared_gate});
  }
  store_update(workers, update, op.out);
}

}  // namespace shunter::cpu
