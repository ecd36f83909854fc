#include "support/attention_trial.h"

namespace shunter::test {
namespace {

// A block goes from one short task to the next, so a stage that is released too early shows now and then.
TEST_P(OpTest, GqaPrefillRepeatsBitForBit) {
  const AttentionCase attention{{2, on_cpu() ? 1 : 8, 128},
                                {{1, 1}, {2, 2}, {63, 63}, {64, 64}, {65, 65}, {128, 128}, {129, 129}}};
  run_case(describe(attention), [&] {
    AttentionTrial trial(*this, attention);
    const Gqa op = trial.op();
    ops().gqa(op);
    const std::vector<int32_t> first = download(op.out);
    for (int run = 0; run < (on_cpu() ? 1 : 200); ++run) {
      ops().gqa(op);
      const std::vector<int32_t> again = download(op.out);
      const int64_t word = std::ranges::mismatch(first, again).in1 - first.begin();
      check("the first difference")
          .that(2 * word / op.out.size(1), 2 * word % op.out.size(1), run, word == std::ssize(first));
    }
  });
}

TEST_P(OpTest, GqaCanQuantizeItsResult) {
  for (const Heads heads : {Heads{2, 3, 64}, Heads{1, 3, 128}, Heads{2, 1, 256}}) {
    for (const int decode_count : {0, 2}) {
      const AttentionCase attention{heads, {{1, 90}, {1, 5}, {130, 150}, {7, 7}, kPadding}, decode_count};
      run_case(describe(attention), [&] {
        AttentionTrial trial(*this, attention);
        const Gqa plain = trial.op();
        const int64_t width = plain.out.size(1);
        Gqa op = trial.op();
        op.quantized = poisoned_matrix(DType::kFP8, plain.out.size(0), width);
        ops().gqa(plain);
        ops().gqa(op);
        const std::vector<float> wanted = floats(plain.out);
        const std::vector<float> codes = floats(op.quantized.values);
        const std::vector<float> scales = floats(op.quantized.scales);
        for (int64_t i = 0; i < std::ssize(codes); ++i) {
          const float scale = scales[i / kScaleBlock];
          // E4M3 has three bits of mantissa, and its smallest step is 1 / 512.
          check("out").near(i / width, i % width, codes[i] * scale, wanted[i],
                            std::abs(wanted[i]) / 14 + scale / 512);
        }
      });
    }
  }
}

}  // namespace
}  // namespace shunter::test
