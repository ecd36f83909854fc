#pragma once

#include <nanobind/nanobind.h>

// The parts of the module `shunter._core`, whose types are in python/shunter/_core.pyi.
namespace shunter {

void bind_records(nanobind::module_& module);
void bind_engine(nanobind::module_& module);
void bind_bench(nanobind::module_& module);

}  // namespace shunter
