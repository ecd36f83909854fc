#pragma once

#include <cstdio>

#include "base/check.h"

namespace shunter {

/// Writes one line for the operator to stderr. One call keeps the lines of several threads whole.
template <typename... Parts>
void log_warning(const Parts&... parts) {
  std::fputs(text("shunter: ", parts..., '\n').c_str(), stderr);
}

}  // namespace shunter
