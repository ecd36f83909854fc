#pragma once

#include <nanobind/nanobind.h>

// The parts of the module `shunter._core`, whose types are in python/shunter/_core.pyi.
namespace shunter {

void bind_records(nanobind::module_& module);
void bind_engine(nanobind::module_& module);
void bind_bench(nanobind::module_& module);
/// The submodule `transfer`, whose types are in python/shunter/transfer.pyi.
void bind_transfer(nanobind::module_& parent);

}  // namespace shunter
