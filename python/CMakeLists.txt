# The compiled part of the Python package: the target rowgrad_python and the install component
# `python`.
#
#   _core             the binding
#   lib/librowgrad    the host's back ends, for _core and for other people's extensions
#   lib/librowgrad_X  a GPU back end, which enters librowgrad's catalog when it is loaded
#   _X                a module that only loads it
#
# `pip install` builds the modules for the Python that runs it. `./run wheels` asks for the stable
# ABI instead, which sets SKBUILD_SABI_VERSION. The part of nanobind that depends on Python's
# version is then left out, and comes from the package nanobind-backend at run time.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)
# A build without pip's isolation ignores pyproject.toml's pin.
if(nanobind_VERSION VERSION_LESS 2.5)
  message(FATAL_ERROR "The Python package needs nanobind 2.5 or later, not ${nanobind_VERSION}")
endif()
find_package(Threads REQUIRED)

set(source_dir ${PROJECT_SOURCE_DIR}/src)
set(origin "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")
set(component COMPONENT python EXCLUDE_FROM_ALL)
add_custom_target(rowgrad_python)

# rowgrad_ship(TARGET FOLDER RPATH), both relative to the package.
function(rowgrad_ship target folder rpath)
  rowgrad_compile_options(${target})
  set_target_properties(${target} PROPERTIES INSTALL_RPATH ${origin}/${rpath})
  install(TARGETS ${target} LIBRARY DESTINATION rowgrad/${folder} ${component})
  add_dependencies(rowgrad_python ${target})
endfunction()

# It has no OpenMP, since torch brings the threads, and no version, since a wheel holds no links.
add_library(rowgrad_python_library SHARED ${source_dir}/runtime/catalog.cpp)
set_target_properties(rowgrad_python_library PROPERTIES OUTPUT_NAME rowgrad)
target_include_directories(rowgrad_python_library PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(rowgrad_python_library PRIVATE ROWGRAD_VERSION="${PROJECT_VERSION}")
target_link_libraries(rowgrad_python_library PRIVATE rowgrad_host_objects Threads::Threads)
rowgrad_ship(rowgrad_python_library lib "")

if(ROWGRAD_HIGHWAY_FROM)
  target_sources(rowgrad_python_library PRIVATE ${source_dir}/cpu/threads.cpp)
  target_compile_definitions(rowgrad_python_library PRIVATE ROWGRAD_WITH_HIGHWAY)
endif()
# The machine that installs the wheel may lack Highway, so a shared one goes along.
if(ROWGRAD_HIGHWAY_FROM STREQUAL "system")
  find_package(hwy CONFIG REQUIRED)
  get_target_property(highway_type hwy::hwy TYPE)
  get_target_property(highway_library hwy::hwy LOCATION)
  file(REAL_PATH ${highway_library} highway_library)
  if(highway_type STREQUAL "SHARED_LIBRARY")
    install(PROGRAMS ${highway_library} DESTINATION rowgrad/lib
            RENAME $<TARGET_SONAME_FILE_NAME:hwy::hwy> ${component})
  endif()
  find_file(highway_license NAMES copyright LICENSE PATHS ${CMAKE_SYSTEM_PREFIX_PATH}
            PATH_SUFFIXES share/doc/libhwy-dev share/licenses/highway NO_DEFAULT_PATH NO_CACHE)
elseif(ROWGRAD_HIGHWAY_FROM)
  file(GLOB highway_license ${PROJECT_BINARY_DIR}/highway/*/LICENSE)
endif()
if(highway_license)
  install(FILES ${highway_license} DESTINATION rowgrad/lib RENAME LICENSE.highway ${component})
endif()

set(binding_options NOMINSIZE NB_SUPPRESS_WARNINGS)
if(SKBUILD_SABI_VERSION)
  list(PREPEND binding_options BACKEND_MODULE nanobind_backend)
endif()
nanobind_add_module(_core ${binding_options} binding.cpp direct_step.cpp few_lookups.cpp
                    files.cpp kernels.cpp layout.cpp maps.cpp reduction.cpp tensors.cpp
                    workspaces.cpp)
target_include_directories(_core PRIVATE ${source_dir})
target_link_libraries(_core PRIVATE rowgrad_python_library)
rowgrad_ship(_core "" lib)

# These need no toolkit, so every build knows of them and the linter sees them.
add_library(rowgrad_gpu_module OBJECT EXCLUDE_FROM_ALL gpu_module.cpp)
target_link_libraries(rowgrad_gpu_module PRIVATE Python::Module)
rowgrad_compile_options(rowgrad_gpu_module)
if(SKBUILD_SABI_VERSION)
  target_compile_definitions(rowgrad_gpu_module PRIVATE Py_LIMITED_API=0x030A0000)
endif()
foreach(platform cuda hip)
  add_library(rowgrad_${platform}_loader OBJECT EXCLUDE_FROM_ALL ${platform}.cpp)
  target_include_directories(rowgrad_${platform}_loader PRIVATE ${PROJECT_SOURCE_DIR}/include
                             ${source_dir})
  rowgrad_compile_options(rowgrad_${platform}_loader)
endforeach()

function(rowgrad_add_gpu_module platform runtime)
  set(library rowgrad_python_${platform})
  add_library(${library} SHARED $<TARGET_OBJECTS:rowgrad_${platform}_loader>
                                $<TARGET_OBJECTS:rowgrad_${platform}_objects>)
  # ROCm's libraries are often not on the loader's path.
  set_target_properties(${library} PROPERTIES OUTPUT_NAME rowgrad_${platform} LINKER_LANGUAGE CXX
                                              INSTALL_RPATH_USE_LINK_PATH ON)
  target_link_libraries(${library} PRIVATE rowgrad_python_library ${runtime})
  # The static CUDA runtime must not meet torch's, which may be another version.
  target_link_options(${library} PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
  rowgrad_ship(${library} lib "")

  Python_add_library(_${platform} MODULE WITH_SOABI $<TARGET_OBJECTS:rowgrad_gpu_module>)
  target_link_libraries(_${platform} PRIVATE -Wl,--push-state,--no-as-needed ${library}
                                             -Wl,--pop-state)
  if(SKBUILD_SABI_VERSION)
    set_target_properties(_${platform} PROPERTIES SUFFIX .abi3.so)
  endif()
  rowgrad_ship(_${platform} "" lib)
endfunction()

if(ROWGRAD_CUDA)
  rowgrad_add_gpu_module(cuda CUDA::cudart_static)
  cmake_path(GET CUDAToolkit_BIN_DIR PARENT_PATH cuda_root)
endif()
if(ROWGRAD_HIP)
  rowgrad_add_gpu_module(hip hip::host)
  if(ROWGRAD_HIP_BACKWARD)
    target_sources(rowgrad_python_hip PRIVATE $<TARGET_OBJECTS:rowgrad_hip_tuned_objects>)
    target_compile_definitions(rowgrad_hip_loader PRIVATE ROWGRAD_WITH_HIP_BACKWARD)
  endif()
  cmake_path(GET hip_INCLUDE_DIR PARENT_PATH hip_root)
endif()

include(CMakePackageConfigHelpers)
configure_file(rowgradConfig.cmake.in package/rowgradConfig.cmake @ONLY)
write_basic_package_version_file(package/rowgradConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/package/ DESTINATION rowgrad/lib/cmake/rowgrad
        ${component})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/rowgrad DESTINATION rowgrad/include ${component})
