#include <nanobind/stl/tuple.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "base/check.h"
#include "python/bindings.h"

namespace nb = nanobind;

namespace shunter {
namespace {

/// Sums in double precision, since a good format's divergence is near float's rounding of such a sum.
struct Softmax {
  explicit Softmax(const nb::bytes& bytes) : logits(bytes.size() / sizeof(float)) {
    std::memcpy(logits.data(), bytes.data(), logits.size() * sizeof(float));
    best = std::max_element(logits.begin(), logits.end()) - logits.begin();
    double sum = 0;
    for (const double logit : logits) sum += std::exp(logit - logits[best]);
    normalizer = logits[best] + std::log(sum);
  }

  [[nodiscard]] double logprob(size_t token) const { return logits[token] - normalizer; }

  std::vector<float> logits;
  size_t best;
  double normalizer;
};

std::tuple<double, double, double, bool> compare_logits(const nb::bytes& reference,
                                                        const nb::bytes& candidate, size_t token) {
  require<InvalidInput>(reference.size() == candidate.size() && token < reference.size() / sizeof(float),
                        "logits of ", reference.size(), " and ", candidate.size(),
                        " bytes cannot be compared at token ", token);
  const Softmax p(reference);
  const Softmax q(candidate);
  double divergence = 0;
  for (size_t i = 0; i < p.logits.size(); ++i)
    divergence += std::exp(p.logprob(i)) * (p.logprob(i) - q.logprob(i));
  return {p.logprob(token), q.logprob(token), divergence, p.best == q.best};
}

}  // namespace

void bind_eval(nb::module_& module) {
  module.def("compare_logits", compare_logits, nb::arg("reference"), nb::arg("candidate"), nb::arg("token"));
}

}  // namespace shunter
