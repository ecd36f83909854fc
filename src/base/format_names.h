#pragma once

#include <array>
#include <ostream>
#include <string_view>

#include "base/check.h"
#include "base/formats.h"

namespace shunter {

/// The formats' names as flags spell them, in the order of `Format`.
inline constexpr std::array<std::string_view, 6> kFormatNames{"bf16",  "fp8",   "mxfp8",
                                                              "mxfp4", "nvfp4", "int4"};

inline std::ostream& operator<<(std::ostream& out, Format format) {
  return out << kFormatNames.at(static_cast<size_t>(format));
}

inline Format format_named(std::string_view name) {
  for (size_t index = 0; index < kFormatNames.size(); ++index) {
    if (kFormatNames[index] == name) return static_cast<Format>(index);
  }
  throw InvalidInput(
      text("the format is \"", name, "\", but must be one of bf16, fp8, mxfp8, mxfp4, nvfp4, int4"));
}

}  // namespace shunter
