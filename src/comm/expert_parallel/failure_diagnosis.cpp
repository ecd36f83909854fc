#include "comm/expert_parallel/failure_diagnosis.h"

#include <algorithm>

#include "base/check.h"

namespace shunter::comm {
namespace {

bool waited_for(const AbortReport& report, int rank) {
  return ((report.missing[rank / 32] >> (rank % 32)) & 1) != 0;
}

bool waited(const AbortReport& report) {
  return std::ranges::any_of(report.missing, [](int32_t word) { return word != 0; });
}

std::vector<int> at_own_fault(const AbortReports& reports) {
  std::vector<int> ranks;
  for (const auto& [rank, report] : reports) {
    if (report.is_own_fault()) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace

std::vector<int> faulty_ranks(const AbortReports& reports) {
  if (std::vector<int> stopped = at_own_fault(reports); !stopped.empty()) return stopped;
  std::vector<int> awaited;
  std::vector<int> at_fault;
  for (int rank = 0; rank < kMaxRanks; ++rank) {
    if (std::ranges::none_of(reports, [&](const auto& entry) { return waited_for(entry.second, rank); }))
      continue;
    awaited.push_back(rank);
    if (!reports.contains(rank) || !waited(reports.at(rank))) at_fault.push_back(rank);
  }
  // The two ends of a broken link wait for each other, so both are named.
  return at_fault.empty() ? awaited : at_fault;
}

std::string own_fault_of(const AbortReport& report) {
  switch (report.cause) {
    case AbortReport::Cause::kOverflow:
      return text(" was sent ", report.found, " rows where it has room for ", report.limit);
    case AbortReport::Cause::kUnevenTpRanks:
      return text(" passed ", report.found, " tokens where another TP rank passed ", report.limit);
    case AbortReport::Cause::kUncombined:
      return " replayed a dispatch although its last one was not combined";
    default:
      return "";
  }
}

bool is_settled(const AbortReports& reports, int live_ranks) {
  const auto silent = live_ranks - std::ssize(reports);
  if (silent <= 0) return true;
  // An abort signal can overtake the report of the rank that raised it.
  if (std::ranges::all_of(reports,
                          [](const auto& entry) { return entry.second.cause == AbortReport::Cause::kAbort; }))
    return false;
  const std::vector<int> faulty = faulty_ranks(reports);
  return silent == 1 && faulty.size() == 1 && !reports.contains(faulty[0]);
}

}  // namespace shunter::comm
