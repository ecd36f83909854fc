#include "engine/worker/runner_output.h"

#include "engine/common/serialization.h"

namespace shunter {
namespace {

void visit_runner_output(auto& fields, auto& output) {
  fields(output.rank, output.has_top_logprobs, output.experts_touched, output.prompts.scores);
  fields.each(output.sampled,
              [&](auto& one) { output.has_top_logprobs ? fields(one) : fields(one.token, one.logprob); });
  fields.maybe(output.load, [&](auto& load) { fields(load.wait_seconds, load.expert_rows); });
}

}  // namespace

Bytes encode(const RunnerOutput& output) {
  Writer fields;
  visit_runner_output(fields, output);
  return fields.take();
}

RunnerOutput decode_runner_output(ByteView bytes) {
  Reader fields(bytes);
  RunnerOutput output;
  visit_runner_output(fields, output);
  return output;
}

}  // namespace shunter
