#include <nanobind/stl/optional.h>

#include <array>

#include "python/comm_objects.h"
#include "shunter/all_reduce.h"

namespace shunter::comm::python {
namespace {

using nb::literals::operator""_a;
using BoundAllReduce = Closable<AllReduce>;

void open_all_reduce(BoundAllReduce* self, const BoundGroup& group, int hidden, int max_tokens, int size,
                     bool float32, std::optional<int> one_shot_tokens, bool multicast, double timeout,
                     std::optional<double> startup_timeout) {
  const AllReduceOptions options{.hidden = hidden,
                                 .max_tokens = max_tokens,
                                 .size = size,
                                 .float32 = float32,
                                 .one_shot_tokens = one_shot_tokens,
                                 .multicast = multicast,
                                 .timeout = Seconds(timeout),
                                 .startup_timeout = std::optional<Seconds>(startup_timeout)};
  new (self) BoundAllReduce{"all-reduce", group.gpu, make_without_gil<AllReduce>(*group.group, options)};
}

nb::ndarray<> buffer(const BoundAllReduce& self) {
  return self.rows_at(self.borrow()->buffer(), self.borrow()->options().max_tokens);
}

const char* form_for(const BoundAllReduce& self, int tokens) {
  return std::array{"one_shot", "two_shot", "multicast"}[static_cast<int>(self.borrow()->form_for(tokens))];
}

void sum(const BoundAllReduce& self, int tokens, Address rows, Address weights, int top_k, Address out,
         Address stream) {
  self.call<&AllReduce::sum>(Partial{tokens, at(rows), at<float>(weights), top_k}, at(out), at(stream));
}

void sum_add_norm(const BoundAllReduce& self, int tokens, Address rows, Address weights, int top_k,
                  Address residual, float scale, Address weight, float epsilon, Address out, Address codes,
                  Address scales, Address stream) {
  self.call<&AllReduce::sum_add_norm>(
      Partial{tokens, at(rows), at<float>(weights), top_k},
      AddNorm{at(residual), scale, at<float>(weight), epsilon, at(out), at(codes), at<float>(scales)},
      at(stream));
}

}  // namespace

void bind_all_reduce(nb::module_& module) {
  nb::class_<BoundAllReduce>(module, "AllReduce")
      .def("__init__", open_all_reduce, "group"_a, "hidden"_a, "max_tokens"_a, "size"_a, "float32"_a,
           "one_shot_tokens"_a.none(), "multicast"_a, "timeout"_a, "startup_timeout"_a.none())
      .def("close", [](BoundAllReduce& self) { self.object.reset(); })
      .def("buffer", buffer)
      .def("form_for", form_for)
      .def("sum", sum)
      .def("sum_add_norm", sum_add_norm)
      .def("check", [](const BoundAllReduce& self) { self.borrow()->check(); })
      .def("waited", [](const BoundAllReduce& self) { return self.call<&AllReduce::waited>().count(); });
}

}  // namespace shunter::comm::python
