#include "engine/kv_transfer/prefill_request.h"

#include "engine/common/serialization.h"
#include "ops/batch.h"
#include "shunter/all_reduce.h"

namespace shunter {
namespace {

// Within these bounds, no offset that a prefiller computes can overflow. The TransferEngine checks that each
// write lies inside its region.
constexpr int64_t kMaxBytes = int64_t{1} << 44;
constexpr int64_t kMaxRows = int64_t{1} << 16;

bool within(int64_t value, int64_t least, int64_t most) { return value >= least && value <= most; }

bool is_plausible(const PartLayout& layout) {
  return within(layout.offset, 0, kMaxBytes) && within(layout.stride, 0, kMaxBytes) &&
         within(layout.ring, 1, kMaxRows) && within(layout.ring_stride, 0, kMaxBytes);
}

bool is_plausible(const PrefillRequest& request) {
  const Reservation& to = request.reservation;
  return request.tokens.size() > 1 && within(to.slot, 0, kMaxRows) && to.first_page >= 0 &&
         within(to.snapshot.row, 0, kMaxRows) && to.snapshot.length % kPageTokens == 0 &&
         (to.snapshot.row == 0 || within(to.snapshot.length, 1, std::ssize(request.tokens) - 1)) &&
         to.first_page + std::ssize(to.pages) == ceil_div(std::ssize(request.tokens) - 1, kPageTokens) &&
         within(std::ssize(to.addresses), 1, comm::kMaxReduceSize) &&
         std::ranges::all_of(to.layouts, [](const PartLayout& layout) { return is_plausible(layout); });
}

void visit_settings(auto& fields, auto& request) {
  fields.each(request.settings, [&](auto& setting) { fields(setting); });
}

void visit_rest(auto& fields, auto& request) {
  fields(request.tokens, request.cache_salt, request.priority);
  visit_reservation(fields, request.reservation);
}

}  // namespace

Bytes encode(const PrefillRequest& request) {
  Writer fields;
  visit_settings(fields, request);
  visit_rest(fields, request);
  return fields.take();
}

PrefillRequest decode_prefill_request(ByteView bytes, const std::vector<std::string>& settings) {
  Reader fields(bytes);
  PrefillRequest request;
  try {
    // The settings come first, because they include the protocol version that the rest depends on.
    visit_settings(fields, request);
    if (request.settings == settings) visit_rest(fields, request);
  } catch (const Error&) {
    throw InvalidInput("the prefill request is truncated");
  }
  const auto [theirs, ours] = std::ranges::mismatch(request.settings, settings);
  if (theirs != request.settings.end() && ours != settings.end())
    throw InvalidInput(text("the decoder has ", *theirs, ", but this prefiller has ", *ours));
  require<InvalidInput>(is_plausible(request), "the prefill request is malformed");
  return request;
}

}  // namespace shunter
