# Builds stepgraph._cuda. Where CUDA cannot exist, nothing is built and stepgraph runs on the CPU.
cmake_minimum_required(VERSION 3.24)
project(stepgraph LANGUAGES NONE)

option(STEPGRAPH_CUDA "Build the CUDA kernels" ON)
if(NOT STEPGRAPH_CUDA OR NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(STATUS "stepgraph: no CUDA kernels; it will run on the CPU")
  return()
endif()

enable_language(CXX)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# Prefer the nvcc that pip installs for the build; without build isolation, take the system's.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import sys, os; print(';'.join(os.path.join(p, 'nvidia', 'cu13', 'bin') for p in sys.path if p))"
  OUTPUT_VARIABLE wheel_bins OUTPUT_STRIP_TRAILING_WHITESPACE)
find_program(WHEEL_NVCC nvcc PATHS ${wheel_bins} NO_DEFAULT_PATH NO_CACHE)
if(WHEEL_NVCC AND NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER "${WHEEL_NVCC}")
  get_filename_component(wheel_lib "${WHEEL_NVCC}/../../lib" ABSOLUTE)
  string(APPEND CMAKE_CUDA_FLAGS_INIT " -L${wheel_lib}")
  link_directories("${wheel_lib}")
endif()

include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(FATAL_ERROR "stepgraph found no nvcc. Install without --no-build-isolation, so that pip "
                      "fetches one, or pass -C cmake.define.STEPGRAPH_CUDA=OFF to run on the CPU only.")
endif()

# Machine code for Ampere, Ada and Hopper; the driver compiles the PTX for Turing and newer chips.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 75-virtual 80-real 90)
endif()
enable_language(CUDA)
# The attention kernels use instructions that only the target 90a has.
list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90$" "90a-real;90-virtual")
list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90-real$" "90a-real")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cu csrc/*.cpp)
pybind11_add_module(_cuda NO_EXTRAS ${sources})
target_include_directories(_cuda PRIVATE csrc)
set_target_properties(_cuda PROPERTIES CXX_STANDARD 17 CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
# Reading pybind11 is most of a binding's compile time, so they are compiled as one file, in which
# each one's static `binding` gets a name of its own.
set_target_properties(_cuda PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 UNITY_BUILD_UNIQUE_ID binding)
list(FILTER sources INCLUDE REGEX "[.]cu$")
set_source_files_properties(${sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
string(REPLACE ";" " " architectures "${CMAKE_CUDA_ARCHITECTURES}")
target_compile_definitions(_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:STEPGRAPH_ARCHITECTURES=\"${architectures}\">")
install(TARGETS _cuda DESTINATION stepgraph)
