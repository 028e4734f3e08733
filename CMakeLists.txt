cmake_minimum_required(VERSION 3.24)
project(symmem LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "symmem runs on Linux only: it needs memfd and futex. This is ${CMAKE_SYSTEM_NAME}.")
endif()

option(SYMMEM_PYTHON "Build the extension module symmem._C" ON)
option(SYMMEM_TESTS "Build the C++ tests" OFF)
option(SYMMEM_WERROR "Treat warnings as errors" OFF)
set(SYMMEM_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize=")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Compiling a layer's files together is several times quicker, and lets them inline each other.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 16)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wconversion)
if(SYMMEM_WERROR)
  add_compile_options(-Werror)
endif()
if(SYMMEM_SANITIZE)
  add_compile_options(-fsanitize=${SYMMEM_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
  add_link_options(-fsanitize=${SYMMEM_SANITIZE})
endif()

find_package(Threads REQUIRED)

# A layer is a folder of csrc/, and links only the layers below it.
function(symmem_layer name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/csrc/${name}/*.cpp")
  add_library(symmem_${name} STATIC ${sources})
  target_include_directories(symmem_${name} PUBLIC "${PROJECT_SOURCE_DIR}/csrc")
  target_link_libraries(symmem_${name} PUBLIC ${ARGN})
endfunction()

symmem_layer(core Threads::Threads)
symmem_layer(host symmem_core)
symmem_layer(nvshmem symmem_core ${CMAKE_DL_LIBS})
symmem_layer(collectives symmem_host symmem_nvshmem)
symmem_layer(p2p symmem_host)
symmem_layer(signals symmem_host symmem_nvshmem)
symmem_layer(engine symmem_collectives symmem_p2p)
# Each of these is compiled for an instruction set of its own.
set_source_files_properties(csrc/collectives/reduce_avx2.cpp csrc/collectives/reduce_avx512.cpp
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# The CUDA kernels travel as text, for NVRTC to compile, so that building needs no CUDA toolkit.
file(GLOB_RECURSE kernel_files CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/csrc" csrc/*.cu csrc/*.cuh)
set(kernel_sources "")
foreach(name ${kernel_files}
             collectives/cuda/job.hpp collectives/cuda/rows_job.hpp collectives/reduce_rules.inc
             collectives/reduction_kinds.hpp core/splits.hpp
             nvshmem/kernel_types.hpp nvshmem/lane.hpp nvshmem/status_page.hpp
             signals/device_job.hpp signals/protocol.hpp signals/word.hpp)
  file(READ "csrc/${name}" text)
  string(APPEND kernel_sources "{\"${name}\", R\"source(${text})source\"},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "csrc/${name}")
endforeach()
file(CONFIGURE OUTPUT kernel_sources.cpp @ONLY CONTENT [[
#include "nvshmem/kernel_sources.hpp"
std::vector<std::pair<std::string_view, std::string_view>> symmem::nvshmem::kernel_sources() {
  return {@kernel_sources@};
}
]])
target_sources(symmem_nvshmem PRIVATE "${PROJECT_BINARY_DIR}/kernel_sources.cpp")

if(SYMMEM_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -m pybind11 --cmakedir
    OUTPUT_VARIABLE pybind11_ROOT
    OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  find_package(pybind11 3 CONFIG REQUIRED)

  file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
  pybind11_add_module(_C NO_EXTRAS ${sources})
  target_link_libraries(_C PRIVATE symmem_engine symmem_signals)
  set_target_properties(_C PROPERTIES UNITY_BUILD_BATCH_SIZE 10)
  target_link_options(_C PRIVATE LINKER:--exclude-libs,ALL)
endif()

if(SYMMEM_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
