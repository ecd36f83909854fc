find_package(hwy REQUIRED)

set(sources attend.cpp cpu_ops.cpp delta.cpp few_rows.cpp latents.cpp project.cpp rotary.cpp route.cpp rows.cpp
  sample.cpp simd/add_weighted.cpp simd/microscaled.cpp simd/multiply.cpp simd/vectors.cpp)
target_sources(shunter_ops PRIVATE ${sources})
target_link_libraries(shunter_ops PRIVATE hwy::hwy)
# A compiler free to fuse multiplies and adds could round the same row differently in two tile shapes.
set_source_files_properties(${sources} TARGET_DIRECTORY shunter_ops PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
