# Unity builds. Most of a file's compile time goes to its headers, so the sanitizers' builds and that of
# scripts/serve compile each folder as one unit. The plain build does not, so that it finds a missing include.
#
# CMake's own UNITY_BUILD is not used: it writes absolute paths, so that another clone misses ccache, and it
# leaves out every file that has options of its own.

# Replaces a target's .cpp files with one unit for each folder and set of options.
function(shunter_join_sources target)
  get_target_property(source_folder ${target} SOURCE_DIR)
  get_target_property(binary_folder ${target} BINARY_DIR)
  get_property(sources TARGET ${target} PROPERTY SOURCES)
  set(unit_folder ${binary_folder}/${target}_units)
  set(units "")
  set(separate "")
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${source_folder} NORMALIZE)
    # Highway includes such a file again for each instruction set. A stand-in defines the same names as its
    # folder.
    file(STRINGS ${source} includes_itself REGEX "hwy/foreach_target\\.h")
    if(includes_itself OR source MATCHES "without_cuda" OR NOT source MATCHES "\\.cpp$")
      list(APPEND separate ${source})
      continue()
    endif()
    get_property(options SOURCE ${source} TARGET_DIRECTORY ${target} PROPERTY COMPILE_OPTIONS)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${SHUNTER_ROOT})
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${unit_folder})
    string(MAKE_C_IDENTIFIER "${folder}${options}" unit)
    list(APPEND units ${unit})
    string(APPEND text_of_${unit} "#include \"${source}\"\n")
    set(options_of_${unit} ${options})
  endforeach()

  set_property(TARGET ${target} PROPERTY SOURCES ${separate})
  list(REMOVE_DUPLICATES units)
  foreach(unit IN LISTS units)
    set(file ${unit_folder}/${unit}.cpp)
    file(CONFIGURE OUTPUT ${file} CONTENT "${text_of_${unit}}")
    set_property(TARGET ${target} APPEND PROPERTY SOURCES ${file})
    # GCC takes an included .cpp file for a header, and warns of members whose types are file-local.
    set_property(SOURCE ${file} TARGET_DIRECTORY ${target}
      PROPERTY COMPILE_OPTIONS ${options_of_${unit}} -Wno-subobject-linkage)
  endforeach()
endfunction()
