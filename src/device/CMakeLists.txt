shunter_layer(device SOURCES device.cpp device_choice.cpp gpu_inventory.cpp
  USES shunter_base Threads::Threads ${CMAKE_DL_LIBS})
add_subdirectory(cpu)
if(SHUNTER_CUDA)
  target_sources(shunter_device PRIVATE cuda/cuda_device.cpp cuda/cuda_stream.cpp cuda/driver.cpp
    cuda/gdrcopy.cpp cuda/gpu_multicast.cpp cuda/gpu_sharing.cpp cuda/green_context.cpp cuda/mapping.cpp)
  target_compile_definitions(shunter_device PRIVATE SHUNTER_WITH_CUDA ${SHUNTER_BUILT_FOR})
  target_link_libraries(shunter_device PUBLIC CUDA::cudart_static)
endif()
