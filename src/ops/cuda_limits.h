#pragma once

// The sizes that the CUDA kernels take.
namespace shunter::cuda {

inline constexpr int kMaxHidden = 16384;
inline constexpr int kMaxExperts = 512;
inline constexpr int kMaxTopK = 32;
inline constexpr int kMaxHeadDim = 256;
inline constexpr int kMaxHeadsPerKvHead = 16;
inline constexpr int kMaxVocabulary = 400'000;
inline constexpr int kMlaLatentDim = 512;
inline constexpr int kMlaRopeDim = 64;
inline constexpr int kMlaExpandedDim = 128;  // The nope and value channels of a head, for expanded prefill.
inline constexpr int kMaxQueryRank = 4096;
inline constexpr int kIndexerDim = 128;
inline constexpr int kMaxIndexerTopK = 2048;
inline constexpr int kWindowHeadDim = 512;  // DeepSeek-V4's one row a token, with its rope channels.
inline constexpr int kGdnHeadDim = 128;
inline constexpr int kHyperStreams = 4;

}  // namespace shunter::cuda
