#pragma once

#include <bit>

#include "base/numbers.h"
#include "comm/expert_parallel/protocol/signals.h"

// The stages that send tokens.
namespace shunter::comm {

/// Begins a step. It gives each choice its place among this rank's tokens for that expert, and in the
/// dispatch buffer for that link. Both follow the order of the tokens, so nothing depends on timing.
struct IndexTokens {
  static constexpr const char* kName = "index";
  static constexpr int kTile = 128;  ///< How many tokens are indexed at a time.
  static constexpr int kWords = kTile / 32;

  int chunk = 0;
  Tokens tokens;
  bool after_barrier = false;  ///< Whether an empty combine is queued just before this stage.

  /// For each key, which is an expert or a link: which of the tile's tokens use it, and how many before them
  /// did.
  struct Histogram {
    int32_t* bits;
    int32_t* before;

    SHUNTER_HOST_DEVICE void mark(int key, int token) const { set_bit(bits + key * kWords, token); }
    [[nodiscard]] SHUNTER_HOST_DEVICE int below(int key, int token) const {
      int count = before[key];
      for (int word = 0; word < kWords; ++word) {
        const int wanted = clamped(token - 32 * word, 0, 32);
        count += count_bits(bits[key * kWords + word] & static_cast<uint32_t>((uint64_t{1} << wanted) - 1));
      }
      return count;
    }
    SHUNTER_HOST_DEVICE void next_tile(int key) const {
      before[key] = below(key, kTile);
      for (int word = 0; word < kWords; ++word) bits[key * kWords + word] = 0;
    }
  };

  static int scratch_words(const Plan& plan) {
    return 1 + (plan.padded_experts() + plan.links) * (kWords + 1);
  }

  SHUNTER_HOST_DEVICE void run(const ThreadGroup& threads, const Plan& plan) const {
    threads.launch_dependents();
    State& state = plan.state();
    if (state.uncombined != 0 && !after_barrier) [[unlikely]] {
      threads
          .sync();  // Every thread must have begun, or one could mistake this abort for an earlier failure.
      if (threads.is_leader()) ++state.step;
      return raise_abort(threads, plan, {.cause = AbortReport::Cause::kUncombined});
    }
    const int keys = plan.padded_experts() + plan.links;
    int32_t& last_bad_pair = threads.scratch[0];  // The pair's index plus one, or 0 if all are valid.
    const Histogram histogram{threads.scratch + 1, threads.scratch + 1 + keys * kWords};
    const int live = tokens.live != nullptr ? *tokens.live : tokens.count;
    const bool live_fits = Batch{tokens.count, live}.is_valid();
    const int mine = live_fits ? plan.share_of(live) : 0;
    for (const int word : threads.strided(keys * (kWords + 1))) histogram.bits[word] = 0;
    if (threads.is_leader()) last_bad_pair = 0;
    threads.sync();

    for (int first = 0; first < mine;) {
      const int tile_chunk = first / plan.chunk_tokens;
      const int chunk_end = tile_chunk * plan.chunk_tokens + plan.in_chunk(mine, tile_chunk);
      const int count = clamped(chunk_end - first, 0, int{kTile});
      mark_tile(threads, plan, histogram, first, count);
      threads.sync();
      number_tile(threads, plan, histogram, first, count);
      threads.sync();
      first += count;
      for (const int key : threads.strided(keys)) {
        histogram.next_tile(key);
        const int link = key - plan.padded_experts();
        if (link < 0 || first < chunk_end) continue;
        plan.own(&HeapLayout::link_records)[tile_chunk * plan.links + link] = histogram.before[key];
        histogram.before[key] = 0;
      }
      threads.sync();
    }

    for (const int expert : threads.strided(plan.padded_experts()))
      plan.own(&HeapLayout::counts)[expert] = histogram.before[expert];
    if (!plan.relays) plan_returns(threads, plan, histogram.before);
    if (!threads.is_leader()) return;
    state.round += plan.chunks;
    ++state.step;
    state.uncombined = 1;
    state.batch = {tokens.count, live};
    state.tokens = mine;
    if (!live_fits) [[unlikely]]
      report(plan, {.token = -1, .choice = tokens.count, .value = live});
    if (const int pair = last_bad_pair - 1; pair >= 0) [[unlikely]] {
      report(plan, {.token = pair / plan.top_k, .choice = pair % plan.top_k, .value = expert_at(pair)});
    }
  }

 private:
  [[nodiscard]] SHUNTER_HOST_DEVICE int64_t expert_at(int pair) const {
    return tokens.wide_experts ? static_cast<const int64_t*>(tokens.experts)[pair]
                               : static_cast<const int32_t*>(tokens.experts)[pair];
  }

  SHUNTER_HOST_DEVICE static int link_of(const Plan& plan, int expert) {
    return plan.links == 0 || plan.in_node(plan.owner(expert)) ? -1 : plan.link_to(plan.owner(expert));
  }

  SHUNTER_HOST_DEVICE void mark_tile(const ThreadGroup& threads, const Plan& plan, const Histogram& histogram,
                                     int first, int count) const {
    for (const int i : threads.strided(count * plan.top_k)) {
      const int token = i / plan.top_k;
      const int pair = plan.token_number(first + token) * plan.top_k + i % plan.top_k;
      const int64_t id = expert_at(pair);
      Choice choice{.weight = tokens.weights != nullptr ? tokens.weights[pair] : 1.0F};
      if (id < -1 || id >= plan.experts) {
        raise_to(threads.scratch[0], pair + 1);
        choice.expert = kInvalidExpert;
      } else if (id >= 0 && !plan.is_masked(plan.owner(static_cast<int>(id)))) {
        choice.expert = static_cast<int32_t>(id);
        histogram.mark(choice.expert, token);
        if (const int link = link_of(plan, choice.expert); link >= 0)
          histogram.mark(plan.padded_experts() + link, token);
      }
      plan.own(&HeapLayout::choices)[first * plan.top_k + i] = choice;
    }
  }

  SHUNTER_HOST_DEVICE static void number_tile(const ThreadGroup& threads, const Plan& plan,
                                              const Histogram& histogram, int first, int count) {
    Choice* choices = plan.own(&HeapLayout::choices) + first * plan.top_k;
    for (const int i : threads.strided(count * plan.top_k)) {
      const int token = i / plan.top_k;
      const int expert = choices[i].expert;
      if (expert < 0) continue;
      choices[i].ordinal = histogram.below(expert, token);
      const int link = link_of(plan, expert);
      if (link < 0) continue;
      const int link_experts = plan.link_span * plan.local_experts;
      const int lowest = expert - expert % link_experts;
      bool first_on_link = true;
      for (int earlier = token * plan.top_k; earlier < i; ++earlier) {
        first_on_link &= choices[earlier].expert < lowest || choices[earlier].expert >= lowest + link_experts;
      }
      if (first_on_link) choices[i].position = histogram.below(plan.padded_experts() + link, token);
    }
  }

  /// Results from other nodes will lie in one inbox, by expert and then by ordinal.
  SHUNTER_HOST_DEVICE static void plan_returns(const ThreadGroup& threads, const Plan& plan,
                                               int32_t* counts) {
    if (plan.links == 0) return;
    int32_t* link_rows = counts + plan.padded_experts();  // The links' own counts are no longer needed.
    for (const int link : threads.strided(plan.links)) {
      for (int l = 0; l < plan.local_experts; ++l)
        link_rows[link] += counts[plan.peer_of(link) * plan.local_experts + l];
    }
    threads.sync();
    for (const int link : threads.strided(plan.links)) {
      int row = 0;
      for (int lower = 0; lower < link; ++lower) row += link_rows[lower];
      const int first = plan.peer_of(link) * plan.local_experts;
      for (int expert = first; expert < first + plan.local_experts; ++expert) {
        plan.own(&HeapLayout::return_rows)[expert] = row;
        row += counts[expert];
      }
    }
  }

  SHUNTER_HOST_DEVICE static void report(const Plan& plan, Fault fault) {
    fault.step = static_cast<int32_t>(plan.state().step);
    plan.status().fault = fault;
    store_release(plan.status().faults, ++plan.state().faults);
  }
};

/// Writes each token of a chunk once for this node and once for each link that it takes, and then signals the
/// receivers.
struct PackTokens {
  static constexpr const char* kName = "pack";

  int chunk = 0;
  Tokens tokens;

  [[nodiscard]] int most_rows(const Plan& plan) const {
    return plan.in_chunk(plan.share_of(tokens.count), chunk);
  }
  [[nodiscard]] SHUNTER_HOST_DEVICE int rows(const Plan& plan) const {
    return plan.in_chunk(plan.state().tokens, chunk);
  }
  [[nodiscard]] SHUNTER_HOST_DEVICE int token_of(const Plan& plan, int row) const {
    return plan.token_number(chunk * plan.chunk_tokens + row);
  }
  [[nodiscard]] SHUNTER_HOST_DEVICE const Choice* choices_of(const Plan& plan, int row) const {
    return plan.own(&HeapLayout::choices) + (chunk * plan.chunk_tokens + row) * plan.top_k;
  }
  [[nodiscard]] SHUNTER_HOST_DEVICE std::byte* node_record(const Plan& plan, int row) const {
    return plan.buffer_for_node(chunk) + plan.record_offset(row);
  }
  /// Returns the token's record in the send buffer of choice `j`'s link, or null if the choice needs no copy.
  [[nodiscard]] SHUNTER_HOST_DEVICE std::byte* link_record(const Plan& plan, int row, int j) const {
    if (plan.links == 0) return nullptr;
    const Choice choice = choices_of(plan, row)[j];
    if (choice.position < 0) return nullptr;
    return plan.buffer_for_link(plan.link_to(plan.owner(choice.expert)), chunk) +
           plan.record_offset(choice.position);
  }

  /// Writes all of a record except its values, and the scales that come from quantising them.
  SHUNTER_HOST_DEVICE void describe(const ThreadGroup& threads, const Plan& plan, int row,
                                    std::byte* record) const {
    const int64_t token = token_of(plan, row);
    for (const int j : threads.strided(plan.top_k)) {
      reinterpret_cast<Choice*>(record + plan.value_bytes)[j] = choices_of(plan, row)[j];
    }
    for (const int block : threads.strided(tokens.scales != nullptr ? plan.scale_blocks : 0)) {
      reinterpret_cast<float*>(record + plan.scales_at)[block] =
          // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): the range is then empty.
          tokens.scales[token * plan.scale_blocks + block];
    }
    for (const int word : threads.strided(1 + plan.tag_words)) {
      reinterpret_cast<int32_t*>(record + plan.token_at)[word] =
          word == 0 ? static_cast<int32_t>(token)
                    : static_cast<const int32_t*>(tokens.tags)[token * plan.tag_words + word - 1];
    }
  }

  SHUNTER_HOST_DEVICE void finish(const ThreadGroup& threads, const Plan& plan) const {
    const int records = rows(plan);
    const auto records_for = [&](int link) {
      return records == 0 ? 0 : plan.own(&HeapLayout::link_records)[chunk * plan.links + link];
    };
    // Link -1 stands for this node's dispatch buffer.
    for (const int i : threads.strided((1 + plan.links) * plan.node_experts())) {
      const int link = i / plan.node_experts() - 1;
      const int expert = i % plan.node_experts();
      const int peer = link < 0 ? plan.rank : plan.peer_of(link);
      auto* header = reinterpret_cast<DispatchHeader*>(link < 0 ? plan.buffer_for_node(chunk)
                                                                : plan.buffer_for_link(link, chunk));
      reinterpret_cast<int32_t*>(header + 1)[expert] =
          plan.own(&HeapLayout::counts)[peer / plan.node_size * plan.node_experts() + expert];
      if (expert > 0) continue;
      *header = {.records = link < 0 ? records : records_for(link),
                 .vote = tokens.vote,
                 .return_row = plan.own(&HeapLayout::return_rows)[peer * plan.local_experts],
                 .batch = plan.state().batch,
                 .epoch = epoch_of(plan.state().round)};
    }
    threads.sync();
    post_to_proxy(threads, plan, {Phase::kDispatch, plan.slot_of(chunk)}, [&](int link) {
      return LinkWrite{.from_offset = plan.buffer_for_link(link, chunk) - plan.wire,
                       .to_offset = plan.dispatch_offset(0, plan.slot_of(chunk)),
                       .bytes = plan.record_offset(records_for(link))};
    });
    // A relay signals later, once its links' dispatch buffers have arrived too.
    if (!plan.relays) signal_local_ranks(threads, plan, Signal::kTokens, plan.state().round + chunk);
  }
};

/// The scale of FP8 values whose largest magnitude is `peak`. An infinite one gives an infinite scale.
SHUNTER_HOST_DEVICE inline float scale_for(float peak, Payload payload) {
  const float scale = (peak > kSmallestPeak ? peak : kSmallestPeak) / kFp8Max;
  if (payload != Payload::kFp8PowerOfTwo) return scale;
  return std::bit_cast<float>((std::bit_cast<uint32_t>(scale) + 0x7FFFFFU) & 0x7F800000U);
}

}  // namespace shunter::comm
