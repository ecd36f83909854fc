#pragma once

#include <sstream>
#include <string>

#include "shunter/error.h"

namespace shunter {

/// Joins anything that can be streamed into one string.
template <typename... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

/// Throws a `Kind` whose message is `parts`, joined. Nothing is formatted while `condition` holds.
template <typename Kind = Error, typename... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) throw Kind(text(parts...));
}

}  // namespace shunter
