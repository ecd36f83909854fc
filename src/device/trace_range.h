#pragma once

namespace shunter {

/// Names a span of host time in a profile, as an NVTX range. Nsight Systems also shows the name over the
/// kernels that were launched within it. Without a profiler it costs two indirect calls.
class TraceRange {
 public:
  explicit TraceRange(const char* name);
  ~TraceRange();  // NOLINT(performance-trivially-destructible): only a build without CUDA leaves it empty.
  TraceRange(const TraceRange&) = delete;
  TraceRange& operator=(const TraceRange&) = delete;
};

}  // namespace shunter
