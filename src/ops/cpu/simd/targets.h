#pragma once

// Include before Highway. Each instruction set is one more compilation of every kernel, so only these are
// built, with plain C++ as the fallback. The best that the processor has is chosen at run time.
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))
