# Compiler settings for every target, and the function that declares a layer.

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${SHUNTER_WERROR})

find_program(SHUNTER_CCACHE ccache)
if(SHUNTER_CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${SHUNTER_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${SHUNTER_CCACHE})
endif()

# Op arguments are designated initialisers that leave the optional ones out.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")

if(SHUNTER_SANITIZE)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${SHUNTER_SANITIZE};-fno-sanitize-recover=all;-O1;-g1>")
  add_link_options(-fsanitize=${SHUNTER_SANITIZE})
endif()

if(SHUNTER_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES OFF) # CMake 3.25 cannot spell sm_90a.
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20) # Debian 12's CMake does not know this flag either.
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static) # So that a CUDA build starts on a machine without a driver.
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90a,code=sm_90a;--expt-relaxed-constexpr;-lineinfo>")
endif()

find_package(Threads REQUIRED)

# shunter_layer(NAME SOURCES ... [USES ...]) declares the static library shunter_NAME.
function(shunter_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 layer "" "" "SOURCES;USES")
  add_library(shunter_${name} STATIC ${layer_SOURCES})
  target_include_directories(shunter_${name} PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>)
  target_link_libraries(shunter_${name} PUBLIC ${layer_USES})
endfunction()
