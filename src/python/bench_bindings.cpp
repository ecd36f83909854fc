#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/format_names.h"
#include "bench/all_reduce_case.h"
#include "bench/cases.h"
#include "bench/exchange/cases.h"
#include "bench/planner.h"
#include "bench/transfer/cases.h"
#include "python/bindings.h"

namespace nb = nanobind;
using nb::literals::operator""_a;

namespace shunter {

void bind_bench(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> without_gil;

  nb::class_<bench::Measurement>(module, "Measurement")
      .def_ro("seconds", &bench::Measurement::seconds)
      .def_ro("error", &bench::Measurement::error)
      .def_ro("bytes", &bench::Measurement::bytes)
      .def_ro("flops", &bench::Measurement::flops)
      .def_ro("path", &bench::Measurement::path);
  nb::class_<bench::RanksMeasurement, bench::Measurement>(module, "RanksMeasurement")
      .def_ro("gpus", &bench::RanksMeasurement::gpus);
  nb::class_<bench::Bandwidth>(module, "Bandwidth")
      .def_ro("device_name", &bench::Bandwidth::device_name)
      .def_ro("bytes_per_second", &bench::Bandwidth::bytes_per_second);

  module.def("measure_bandwidth", &bench::measure_bandwidth, "device"_a, without_gil);
  module.def(
      "measure_gemm",
      [](const std::string& device, int rows, int inputs, int outputs, const std::string& format) {
        return bench::measure_gemm(device, {rows, inputs, outputs, format_named(format)});
      },
      "device"_a, "rows"_a, "inputs"_a, "outputs"_a, "format"_a, without_gil);
  module.def(
      "measure_experts",
      [](const std::string& device, int experts, int tokens_each, int hidden, int inner,
         const std::string& format, const std::vector<int64_t>& extra_rows) {
        std::vector<int64_t> rows(std::max(experts, 0), tokens_each);
        for (size_t i = 0; i < std::min(rows.size(), extra_rows.size()); ++i) rows[i] += extra_rows[i];
        return bench::measure_experts(device, {rows, hidden, inner, format_named(format)});
      },
      "device"_a, "experts"_a, "tokens_each"_a, "hidden"_a, "inner"_a, "format"_a,
      "extra_rows"_a = std::vector<int64_t>(), without_gil);
  module.def(
      "measure_attention",
      [](const std::string& device, int sequences, int context, int new_tokens, int heads, int kv_heads,
         int head_dim, int rotated, const std::string& backend) {
        return bench::measure_attention(
            device, {sequences, context, new_tokens, heads, kv_heads, head_dim, rotated, backend});
      },
      "device"_a, "sequences"_a, "context"_a, "new_tokens"_a, "heads"_a, "kv_heads"_a, "head_dim"_a,
      "rotated"_a, "backend"_a, without_gil);
  module.def(
      "measure_sparse_attention",
      [](const std::string& device, int sequences, int rows, int new_tokens, int heads, int chosen,
         int window, bool fp8, bool portable) {
        return bench::measure_sparse_attention(
            device, {sequences, rows, new_tokens, heads, chosen, window, fp8, portable});
      },
      "device"_a, "sequences"_a, "rows"_a, "new_tokens"_a, "heads"_a, "chosen"_a, "window"_a, "fp8"_a,
      "portable"_a, without_gil);
  module.def(
      "measure_all_reduce",
      [](const std::string& device, int ranks, int tokens, int hidden, bool norm) {
        return bench::measure_all_reduce(bench::Devices::named(device), {ranks, tokens, hidden, norm});
      },
      "device"_a, "ranks"_a, "tokens"_a, "hidden"_a, "norm"_a, without_gil);

  nb::class_<bench::PlannerCase>(module, "PlannerCase")
      .def(nb::init<int, int, int, int, double, int, int>(), "dp_ranks"_a, "requests_each"_a, "arrivals"_a,
           "system_tokens"_a, "guided_share"_a, "vocabulary"_a, "steps"_a);
  nb::class_<bench::PlannerFigures>(module, "PlannerFigures")
      .def_ro("loop_seconds", &bench::PlannerFigures::loop_seconds)
      .def_ro("link_seconds", &bench::PlannerFigures::link_seconds)
      .def_ro("tokens", &bench::PlannerFigures::tokens)
      .def_ro("masks", &bench::PlannerFigures::masks)
      .def_ro("cached_share", &bench::PlannerFigures::cached_share);
  module.def("measure_planner", &bench::measure_planner, "shape"_a, without_gil);

  nb::class_<bench::TransferTimes>(module, "TransferTimes")
      .def_ro("engine", &bench::TransferTimes::engine)
      .def_ro("peer", &bench::TransferTimes::peer)
      .def_ro("peer_without_delivery", &bench::TransferTimes::peer_without_delivery);
  module.def(
      "measure_writes",
      [](const std::string& provider, int64_t bytes, int pages, int depth) {
        return bench::measure_writes({provider, bytes, pages, depth});
      },
      "provider"_a, "nbytes"_a, "pages"_a, "depth"_a, without_gil);
  module.def("measure_scatter", &bench::measure_scatter, "provider"_a, "peers"_a, "nbytes"_a, without_gil);

  nb::class_<bench::ExchangeCase>(module, "ExchangeCase")
      .def(nb::init<int, int, std::string, int, int, int, int, bool>(), "ranks"_a, "ranks_per_node"_a,
           "transport"_a, "tokens"_a, "hidden"_a, "experts"_a, "top_k"_a, "prefill"_a);
  nb::class_<bench::Traffic>(module, "Traffic")
      .def_ro("writes", &bench::Traffic::writes)
      .def_ro("bytes", &bench::Traffic::bytes)
      .def_ro("wire_buffer_bytes", &bench::Traffic::wire_buffer_bytes)
      .def_ro("error", &bench::Traffic::error);
  module.def(
      "measure_exchange",
      [](const std::string& device, const bench::ExchangeCase& shape) {
        return bench::measure_exchange(bench::Devices::named(device), shape);
      },
      "device"_a, "shape"_a, without_gil);
  module.def(
      "measure_halves",
      [](const std::string& device, const bench::ExchangeCase& shape) {
        return bench::measure_halves(bench::Devices::named(device), shape);
      },
      "device"_a, "shape"_a, without_gil);
  module.def("measure_proxy", &bench::measure_proxy, "shape"_a, without_gil);
  module.def("count_traffic", &bench::count_traffic, "shape"_a, without_gil);
}

}  // namespace shunter
