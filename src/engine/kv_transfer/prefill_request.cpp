#include "engine/kv_transfer/prefill_request.h"

#include "engine/common/serialization.h"
#include "ops/batch.h"
#include "shunter/all_reduce.h"

namespace shunter {
namespace {

// Within these, no offset that a prefiller works out can overflow. The TransferEngine checks the rest.
constexpr int64_t kMostBytes = int64_t{1} << 44;
constexpr int64_t kMostRows = int64_t{1} << 16;

bool within(int64_t value, int64_t least, int64_t most) { return value >= least && value <= most; }

bool is_plausible(const PartLayout& place) {
  return within(place.offset, 0, kMostBytes) && within(place.stride, 0, kMostBytes) &&
         within(place.ring, 1, kMostRows) && within(place.ring_stride, 0, kMostBytes);
}

bool is_plausible(const PrefillRequest& order) {
  const Reservation& to = order.reservation;
  return order.tokens.size() > 1 && within(to.slot, 0, kMostRows) && to.first_page >= 0 &&
         to.first_page + std::ssize(to.pages) == ceil_div(std::ssize(order.tokens) - 1, kPageTokens) &&
         within(std::ssize(to.addresses), 1, comm::kMaxReduceSize) &&
         std::ranges::all_of(to.layouts, [](const PartLayout& place) { return is_plausible(place); });
}

void visit_settings(auto& fields, auto& order) {
  fields.each(order.settings, [&](auto& setting) { fields(setting); });
}

void visit_rest(auto& fields, auto& order) {
  fields(order.tokens, order.cache_salt);
  visit_reservation(fields, order.reservation);
}

}  // namespace

Bytes encode(const PrefillRequest& order) {
  Writer fields;
  visit_settings(fields, order);
  visit_rest(fields, order);
  return fields.take();
}

PrefillRequest decode_prefill_request(ByteView bytes, const std::vector<std::string>& settings) {
  Reader fields(bytes);
  PrefillRequest order;
  try {
    // The settings come first, and say how to read the rest.
    visit_settings(fields, order);
    if (order.settings == settings) visit_rest(fields, order);
  } catch (const Error&) {
    throw InvalidInput("the order is cut short");
  }
  const auto [theirs, ours] = std::ranges::mismatch(order.settings, settings);
  if (theirs != order.settings.end() && ours != settings.end())
    throw InvalidInput(text("the decoder has ", *theirs, ", but this prefiller has ", *ours));
  require<InvalidInput>(is_plausible(order), "the order is malformed");
  return order;
}

}  // namespace shunter
