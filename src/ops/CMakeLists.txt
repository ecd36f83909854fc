find_package(hwy REQUIRED)

shunter_layer(ops USES shunter_device)
target_link_libraries(shunter_ops PRIVATE hwy::hwy)
# A compiler free to fuse multiplies and adds could round the same row differently in two tile shapes.
target_compile_options(shunter_ops PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>)
if(SHUNTER_CUDA)
  target_compile_definitions(shunter_ops PRIVATE SHUNTER_WITH_CUDA ${SHUNTER_BUILT_FOR})
endif()

if(SHUNTER_CUDA AND 100 IN_LIST SHUNTER_CUDA_ARCHITECTURES)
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
