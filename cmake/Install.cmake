# The library, its headers and the command, with files for find_package and pkg-config. The
# installed tree can be moved.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/rowgrad)
set(pkgconfig_dir ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

install(TARGETS rowgrad EXPORT rowgrad)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/rowgrad TYPE INCLUDE)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE DESTINATION ${CMAKE_INSTALL_DATADIR}/doc/rowgrad)

# A shared library brings its own dependencies. A static one leaves them to whoever links it.
get_target_property(library_type rowgrad TYPE)
if(library_type STREQUAL "STATIC_LIBRARY")
  set(package_dependencies ${ROWGRAD_FIND_DEPENDENCIES})
  list(JOIN ROWGRAD_PC_LIBS " " pkgconfig_dependencies)
else()
  set(package_dependencies "")
  set(pkgconfig_dependencies "")
endif()

# rowgrad::cuda or rowgrad::hip, and the same for pkg-config. The rest of the arguments are Libs.
function(rowgrad_install_platform language platform_cflags)
  string(TOLOWER ${language} platform)
  list(JOIN ARGN " " platform_libs)
  install(TARGETS rowgrad_${platform} EXPORT rowgrad)
  configure_file(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/rowgrad-platform.pc.in
                 package/rowgrad-${platform}.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/package/rowgrad-${platform}.pc DESTINATION ${pkgconfig_dir})
  if(library_type STREQUAL "STATIC_LIBRARY")
    set(pkgconfig_dependencies "${pkgconfig_dependencies} ${platform_libs}" PARENT_SCOPE)
  endif()
endfunction()

if(ROWGRAD_CUDA)
  cmake_path(GET CUDAToolkit_BIN_DIR PARENT_PATH cuda_root)
  list(GET CUDAToolkit_INCLUDE_DIRS 0 cuda_headers)
  rowgrad_install_platform(CUDA -I${cuda_headers}
                           -L${CUDAToolkit_LIBRARY_DIR} -lcudart_static -ldl -lrt -pthread)
endif()
if(ROWGRAD_HIP)
  cmake_path(GET hip_INCLUDE_DIR PARENT_PATH hip_root)
  rowgrad_install_platform(HIP "-D__HIP_PLATFORM_AMD__=1 -I${hip_INCLUDE_DIR}"
                           -L${hip_LIB_INSTALL_DIR} -lamdhip64)
  # ROCm's libraries are often not on the loader's path.
  set_target_properties(rowgrad PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  if(ROWGRAD_BUILD_TOOLS)
    set_target_properties(rowgrad_command PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  endif()
endif()

if(ROWGRAD_BUILD_TOOLS)
  if(library_type STREQUAL "SHARED_LIBRARY")
    file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
    set_property(TARGET rowgrad_command APPEND PROPERTY INSTALL_RPATH
                 "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>/${bin_to_lib}")
  endif()
  install(TARGETS rowgrad_command)
endif()

install(EXPORT rowgrad NAMESPACE rowgrad:: FILE rowgradTargets.cmake DESTINATION ${package_dir})
configure_file(${CMAKE_CURRENT_LIST_DIR}/rowgradConfig.cmake.in package/rowgradConfig.cmake @ONLY)
write_basic_package_version_file(package/rowgradConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/package/rowgradConfig.cmake
              ${PROJECT_BINARY_DIR}/package/rowgradConfigVersion.cmake
        DESTINATION ${package_dir})

file(RELATIVE_PATH pkgconfig_to_include
     ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(${CMAKE_CURRENT_LIST_DIR}/rowgrad.pc.in package/rowgrad.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/package/rowgrad.pc DESTINATION ${pkgconfig_dir})
