#pragma once

#include <memory>

#include "engine/common/serialization.h"
#include "shunter/engine.h"

// A guided sequence's masks on their way from `Engine::guide` to its ranks. One is about 19 KB, so the engine
// loop passes on only pointers to them.
namespace shunter {

using SharedMasks = std::shared_ptr<const TokenMasks>;

/// A row's first sample has this token if the row's masks did not reach the device in time.
inline constexpr int32_t kMissedMasks = -2;

/// The masks for one row of one step.
struct SlotMasks {
  int32_t slot = 0;
  uint32_t ticket = 0;  // See `mask_ticket`.
  SharedMasks masks;
};

/// Masks for a step that has been launched already.
struct LateMasks {
  int32_t dp_rank = 0;
  SlotMasks row;
  SharedMasks
      spent;  // The sequence's masks before these. They come along only to be freed off the engine loop.
};

/// Names a DP rank's step to the device. It wraps around, and is never 0.
constexpr uint32_t mask_ticket(int64_t step) { return static_cast<uint32_t>(2 * step + 1); }

inline void visit_masks(Writer& fields, const SlotMasks& row) { fields(row.slot, row.ticket, *row.masks); }

inline void visit_masks(Reader& fields, SlotMasks& row) {
  auto masks = std::make_shared<TokenMasks>();
  fields(row.slot, row.ticket, *masks);
  row.masks = std::move(masks);
}

}  // namespace shunter
