#pragma once

#include "comm/all_reduce/protocol/plan.h"
#include "device/cuda/rows.cuh"

// How a block moves the all-reduce's rows. A kernel that fuses an all-reduce passes these to a `Lane`.
namespace shunter::comm::kernels {

using cuda::Bf16;
using cuda::column_of;
using cuda::Float8;

/// Adds in order and in float32. Starting from -0 leaves a sum of negative zeros negative.
template <typename AddressOf>
__device__ uint4 sum_in_order(int count, AddressOf address_of) {
  constexpr int kInFlight = 4;
  Float8 sum{{-0.0F, -0.0F, -0.0F, -0.0F, -0.0F, -0.0F, -0.0F, -0.0F}};
  for (int first = 0; first < count; first += kInFlight) {
    uint4 loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i < count) loaded[i] = cuda::stream_16_bytes(address_of(first + i));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i >= count) break;
      const Float8 values = cuda::unpack(loaded[i]);
#pragma unroll
      for (int c = 0; c < Float8::kSize; ++c) sum.at[c] += values.at[c];
    }
  }
  return cuda::pack(sum);
}

/// With NVLS the switch loads from every member, and adds in float32.
__device__ inline uint4 load_sum_of_all(const std::byte* multicast) {
  uint4 v;
  asm volatile("multimem.ld_reduce.relaxed.sys.global.add.acc::f32.v4.bf16x2 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(multicast)
               : "memory");
  return v;
}

__device__ inline void store_to_all(std::byte* multicast, uint4 v) {
  asm volatile("multimem.st.relaxed.sys.global.v4.bf16x2 [%0], {%1, %2, %3, %4};" ::"l"(multicast), "r"(v.x),
               "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
}

/// Returns eight channels of this rank's term for a token.
__device__ inline uint4 term_of(const Partial& partial, int hidden, int64_t token, int column) {
  const cuda::WeightedRows rows{static_cast<const Bf16*>(partial.rows), partial.weights, partial.top_k,
                                hidden, static_cast<const Bf16*>(partial.add)};
  if (partial.weights == nullptr) return cuda::stream_16_bytes(rows.rows + token * hidden + column);
  return cuda::pack(rows.sum<4, true>(token, column));
}

/// A thread holds `kVectors` runs of eight channels of each row.
template <int kVectors, bool kMulticast>
class ReduceRows {
 public:
  __device__ ReduceRows(const ReducePlan& plan, const ReduceCall& call) : plan_(plan), call_(call) {}

  __device__ void share(int token, int64_t offset) const {
    for_columns([&](int column) {
      store_everywhere(offset + 2 * column, term_of(call_.partial, plan_.hidden, token, column));
    });
  }

  __device__ void reduce(int64_t offset) const {
    for_columns([&](int column) {
      const int64_t at = offset + 2 * column;
      if constexpr (kMulticast) {
        store_to_all(plan_.all_heaps + at, load_sum_of_all(plan_.all_heaps + at));
      } else {
        store_everywhere(at,
                         sum_in_order(plan_.members, [&](int member) { return plan_.heaps[member] + at; }));
      }
    });
  }

  /// Orders accesses through the heaps' unicast addresses with those through the multicast address.
  __device__ void fence_alias() const {
    if constexpr (kMulticast) asm volatile("fence.proxy.alias;" ::: "memory");
  }

  __device__ void deliver(int64_t token, int64_t offset, int count, int64_t stride) const {
    const auto sum_at = [&](int column) {
      return sum_in_order(count, [&](int i) { return plan_.heap() + offset + i * stride + 2 * column; });
    };
    if (call_.out != nullptr) {
      return for_columns([&](int column) {
        cuda::store_16_bytes(static_cast<Bf16*>(call_.out) + token * plan_.hidden + column, sum_at(column));
      });
    }
    const AddNorm& given = call_.norm;
    const cuda::ResidualNorm norm{
        .residual = static_cast<Bf16*>(given.residual),
        .update_scale = given.scale,
        .weight = given.weight,
        .epsilon = given.epsilon,
        .hidden = plan_.hidden,
        .out = static_cast<Bf16*>(given.out),
        .quantized = {static_cast<cuda::Fp8*>(given.codes), given.scales, plan_.hidden}};
    Float8 gains[kVectors];
    norm.load_gains(gains);
    norm.normalize(token, gains, [&](int column) {
      return norm.add(token, column, [&](int at) { return cuda::unpack(sum_at(at)); });
    });
    __syncthreads();
  }

 private:
  template <typename Visit>
  __device__ void for_columns(Visit visit) const {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (column_of(v) < plan_.hidden) visit(column_of(v));
    }
  }

  /// Each member starts with the next one, so that no link gets everyone's bytes at once.
  __device__ void store_everywhere(int64_t at, uint4 bytes) const {
    for (int i = 0, member = plan_.member; i < plan_.members; ++i) {
      member = member + 1 == plan_.members ? 0 : member + 1;
      cuda::store_16_bytes(plan_.heaps[member] + at, bytes);
    }
  }

  const ReducePlan& plan_;
  const ReduceCall& call_;
};

}  // namespace shunter::comm::kernels
