#pragma once

#include <cstdlib>
#include <string>

namespace shunter {

/// The variable's value, which is empty if it is not set.
inline std::string environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing here sets one.
  return value != nullptr ? value : "";
}

}  // namespace shunter
