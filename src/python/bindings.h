#pragma once

#include <nanobind/nanobind.h>

// The parts of the module `shunter._core`, whose types are in python/shunter/_core.pyi.
namespace shunter {

void bind_log(nanobind::module_& module);
void bind_records(nanobind::module_& module);
void bind_engine(nanobind::module_& module);
void bind_model_info(nanobind::module_& module);
void bind_quantize(nanobind::module_& module);
void bind_eval(nanobind::module_& module);
void bind_bench(nanobind::module_& module);
void bind_simulation(nanobind::module_& module);
void bind_probes(nanobind::module_& module);
void bind_cluster(nanobind::module_& module);
/// The submodule `transfer`, whose types are in python/shunter/transfer.pyi.
void bind_transfer(nanobind::module_& parent);
/// The submodule `ep`, whose types are in python/shunter/ep/_native.pyi. It uses those of `transfer`.
void bind_ep(nanobind::module_& parent);

}  // namespace shunter
