#pragma once

#include "operands.h"

namespace shunter::test {

/// `shape` is [experts, rows, K]. Scales vary from group to group, and in NVFP4 from row to row.
Operand microscaled_operand(OpTest& test, Format format, const Shape& shape, float deviation);

/// Whether the back end multiplies as Blackwell does: it may quantise the input, and rounds sums to BF16.
bool uses_cutlass_path(OpTest& test);

/// Activations of [1, rows, K] that `format` holds exactly. They are BF16, unless `quantized`.
Operand representable_rows(OpTest& test, Format format, const Shape& shape, bool quantized);

/// [1, rows, 256]. Every row has every code, and over the rows each meets every scale that ops take.
Operand every_code_and_scale(OpTest& test, Format format);

}  // namespace shunter::test
