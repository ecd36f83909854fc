# Compiles every .cpp file of the product for Arm. It links nothing, so it needs none of Arm's libraries.
cmake_minimum_required(VERSION 3.25)
set(CMAKE_TOOLCHAIN_FILE ${CMAKE_CURRENT_LIST_DIR}/toolchain.cmake)
project(shunter_aarch64 LANGUAGES CXX)

set(SHUNTER_WERROR ON)
include(../toolchain.cmake)
set(root ${SHUNTER_ROOT}/)

file(GLOB_RECURSE sources RELATIVE ${root} CONFIGURE_DEPENDS ${root}src/*.cpp)
add_library(host_code OBJECT)
target_include_directories(host_code PRIVATE ${root}include ${root}src)

target_compile_options(host_code PRIVATE -O0)
target_precompile_headers(host_code PRIVATE ${SHUNTER_STANDARD_HEADERS})

find_program(SHUNTER_NVCC nvcc)
if(SHUNTER_NVCC)
  file(REAL_PATH ${SHUNTER_NVCC} nvcc)
  cmake_path(GET nvcc PARENT_PATH cuda_programs)
  target_include_directories(host_code SYSTEM PRIVATE ${cuda_programs}/../include)
  target_compile_definitions(host_code PRIVATE SHUNTER_WITH_CUDA)
else()
  list(FILTER sources EXCLUDE REGEX /cuda/)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND ${Python_EXECUTABLE} -c [[
import nanobind, sysconfig
print(nanobind.include_dir(), sysconfig.get_path("include"), sysconfig.get_config_var("MULTIARCH"), sep=";", end="")
]] OUTPUT_VARIABLE python_headers COMMAND_ERROR_IS_FATAL ANY)
list(POP_BACK python_headers native)
# Debian keeps these headers for each processor. The native ones will do: the types have the same sizes.
set(pyconfig python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}/pyconfig.h)
if(NOT native STREQUAL aarch64-linux-gnu)
  file(CONFIGURE OUTPUT include/aarch64-linux-gnu/${pyconfig} CONTENT "#include <${native}/${pyconfig}>\n")
  foreach(header IN ITEMS openssl/configuration.h openssl/opensslconf.h)
    file(CONFIGURE OUTPUT include/${header} CONTENT "#include <${native}/${header}>\n")
  endforeach()
endif()
target_include_directories(host_code SYSTEM PRIVATE ${python_headers} ${PROJECT_BINARY_DIR}/include)

list(TRANSFORM sources PREPEND ${root})
target_sources(host_code PRIVATE ${sources})
list(FILTER sources INCLUDE REGEX /src/python/)
set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS -fvisibility=hidden) # As nanobind's own types are.
shunter_join_sources(host_code)

# Each example is a program with its own main(), so they cannot be joined.
file(GLOB_RECURSE examples CONFIGURE_DEPENDS ${root}examples/*.cpp)
target_sources(host_code PRIVATE ${examples})
