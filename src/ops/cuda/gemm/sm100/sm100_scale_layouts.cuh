#pragma once

#include <cute/tensor.hpp>
#include <cutlass/detail/blockwise_scale_layout.hpp>
#include <cutlass/detail/sm100_blockscaled_layout.hpp>

#include "base/formats.h"
#include "base/numbers.h"

// CuTe has made this an error, but op arguments are designated initialisers that leave the optional ones out.
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

namespace shunter::cuda {

/// Where CUTLASS looks for a problem's scales. A test checks that Shunter puts them there.
template <Format kFormat>
struct ScaleLayouts {
  using Config = std::conditional_t<
      is_microscaled(kFormat), cutlass::detail::Sm1xxBlockScaledConfig<group_size(kFormat)>,
      cutlass::detail::Sm100BlockwiseScaleConfig<1, kScaleBlock, kScaleBlock, cute::UMMA::Major::K,
                                                 cute::UMMA::Major::K>>;
  using Input = decltype(Config::deduce_layoutSFA());
  using Weight = decltype(Config::deduce_layoutSFB());

  SHUNTER_HOST_DEVICE static Input of_input(int rows, int n, int k) {
    return Config::tile_atom_to_shape_SFA(cute::make_shape(rows, n, k, 1));
  }
  SHUNTER_HOST_DEVICE static Weight of_weight(int rows, int n, int k) {
    return Config::tile_atom_to_shape_SFB(cute::make_shape(rows, n, k, 1));
  }
};

}  // namespace shunter::cuda
