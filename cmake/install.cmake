# `cmake --install` puts the public headers and the static libraries where find_package(shunter) finds them.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/shunter)

foreach(layer IN ITEMS base device transfer comm ops checkpoint model engine)
  set_target_properties(shunter_${layer} PROPERTIES EXPORT_NAME ${layer})
  target_compile_features(shunter_${layer} INTERFACE cxx_std_20)
  install(TARGETS shunter_${layer} EXPORT shunter INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
endforeach()
install(DIRECTORY include/shunter TYPE INCLUDE)
install(EXPORT shunter NAMESPACE shunter:: FILE shunter-targets.cmake DESTINATION ${package_folder})

configure_file(cmake/shunter-config.cmake.in shunter-config.cmake @ONLY)
write_basic_package_version_file(shunter-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/shunter-config.cmake ${PROJECT_BINARY_DIR}/shunter-config-version.cmake
  DESTINATION ${package_folder})
