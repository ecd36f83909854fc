# Points find_package(nanobind) at a copy in the build folder. An isolated build has the package in a new
# place each time, which would defeat ccache for nanobind and for all the bindings.

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_cmake_folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
cmake_path(GET nanobind_cmake_folder PARENT_PATH nanobind_package)
file(COPY ${nanobind_package}/ DESTINATION ${PROJECT_BINARY_DIR}/nanobind)
set(nanobind_DIR ${PROJECT_BINARY_DIR}/nanobind/cmake)
