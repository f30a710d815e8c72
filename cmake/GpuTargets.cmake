# The GPU architectures that ROWGRAD_GPU_TARGETS may name. Scripts use this file too:
#
#   cmake -DTARGETS="sm_90 gfx942" -P cmake/GpuTargets.cmake    prints what they resolve to
cmake_policy(VERSION 3.22)

set(ROWGRAD_KNOWN_GPU_TARGETS
  sm_80 sm_86 sm_89 sm_90 sm_100 sm_120
  gfx908 gfx90a gfx942 gfx950 gfx1030 gfx1100 gfx1201)

# What a program prints, or nothing if it is missing or fails.
function(rowgrad_ask_for_gpus result name)
  find_program(program NAMES ${name} PATHS ENV ROCM_PATH /opt/rocm
               PATH_SUFFIXES bin llvm/bin NO_CACHE)
  set(${result} "" PARENT_SCOPE)
  if(program)
    execute_process(COMMAND ${program} ${ARGN} OUTPUT_VARIABLE output RESULT_VARIABLE status
                    ERROR_QUIET)
    if(status EQUAL 0)
      set(${result} "${output}" PARENT_SCOPE)
    endif()
  endif()
endfunction()

# The GPUs of this machine, known or not: an unknown one gets the fallback tuning.
function(rowgrad_native_gpu_targets result)
  rowgrad_ask_for_gpus(output nvidia-smi --query-gpu=compute_cap --format=csv,noheader)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" nvidia "${output}")
  list(TRANSFORM nvidia REPLACE "([0-9]+)\\.([0-9])" "sm_\\1\\2")
  rowgrad_ask_for_gpus(output rocm_agent_enumerator)
  if(NOT output)
    # That one needs Python.
    rowgrad_ask_for_gpus(output amdgpu-arch)
  endif()
  string(REGEX MATCHALL "gfx[1-9][0-9a-f][0-9a-f]+" amd "${output}")
  set(${result} ${nvidia} ${amd} PARENT_SCOPE)
endfunction()

# `request` has architectures, `native` or `all`, between spaces, commas or semicolons.
function(rowgrad_resolve_gpu_targets result request)
  list(JOIN ROWGRAD_KNOWN_GPU_TARGETS " " known)
  string(REGEX MATCHALL "[^ ,;]+" names "${request}")
  set(targets "")
  foreach(name IN LISTS names)
    if(name STREQUAL "all")
      list(APPEND targets ${ROWGRAD_KNOWN_GPU_TARGETS})
    elseif(name STREQUAL "native")
      rowgrad_native_gpu_targets(native)
      if(NOT native)
        message(FATAL_ERROR "The GPU target is 'native', but nvidia-smi, rocm_agent_enumerator "
                "and amdgpu-arch find no GPU. Name the targets instead (ROWGRAD_GPU_TARGETS "
                "in CMake):\n ${known}")
      endif()
      list(APPEND targets ${native})
    elseif(name IN_LIST ROWGRAD_KNOWN_GPU_TARGETS)
      list(APPEND targets ${name})
    else()
      message(FATAL_ERROR "Unknown GPU target '${name}'. Use native, all, or some of:\n ${known}")
    endif()
  endforeach()
  list(REMOVE_DUPLICATES targets)
  set(${result} ${targets} PARENT_SCOPE)
endfunction()

if(CMAKE_SCRIPT_MODE_FILE STREQUAL CMAKE_CURRENT_LIST_FILE)
  rowgrad_resolve_gpu_targets(targets "${TARGETS}")
  execute_process(COMMAND ${CMAKE_COMMAND} -E echo ${targets})
endif()
