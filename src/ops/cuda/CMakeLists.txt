target_sources(shunter_ops PRIVATE
  attend_decode.cu
  attend_portable.cu
  cuda_ops.cpp
  delta_chunks.cu
  delta_decode.cu
  delta_prefill.cu
  gate.cu
  join_latents.cu
  latents.cu
  memory.cu
  multiply_slowly.cu
  norm.cu
  project.cpp
  project_narrow.cu
  project_skinny.cu
  project_staged.cu
  projector.cpp
  rotate_and_cache.cu
  route.cu
  sample.cu sample_tally.cu
  self_check.cpp
  sm100_multiply_bf16.cu
  sm100_multiply_fp8.cu
  sm100_multiply_mxfp4.cu
  sm100_multiply_mxfp8.cu
  sm100_multiply_nvfp4.cu
  sm90_arrange.cu
  sm90_attend_latent.cu
  sm90_attend_prefill.cu
  sm90_mix_experts.cu
  sm90_project_few.cu
  sm90_project_microscaled.cu
  sm90_project_slim.cu
  sm90_project_tiled.cu
  tensor_map.cpp
  tokens.cu)
target_compile_definitions(shunter_ops PRIVATE SHUNTER_WITH_CUDA ${SHUNTER_BUILT_FOR})

if(100 IN_LIST SHUNTER_CUDA_ARCHITECTURES)
  # scikit-build-core puts site-packages on the search path.
  find_path(SHUNTER_CUTLASS cutlass/detail/sm100_blockscaled_layout.hpp
    PATH_SUFFIXES cutlass_library/source/include DOC "CUTLASS 4.2's include folder")
  if(NOT SHUNTER_CUTLASS)
    message(FATAL_ERROR "Blackwell's kernels need CUTLASS 4.2: set SHUNTER_CUTLASS to its include folder, "
      "or build for Hopper alone with -DSHUNTER_CUDA_ARCHITECTURES=90")
  endif()
  # An isolated build has it in a new place each time, which would defeat ccache.
  file(COPY ${SHUNTER_CUTLASS}/ DESTINATION ${PROJECT_BINARY_DIR}/cutlass)
  target_include_directories(shunter_ops SYSTEM PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:${PROJECT_BINARY_DIR}/cutlass>)
endif()
