cmake_minimum_required(VERSION 3.24)
# The languages are enabled below, once a missing compiler has had a message of its own.
project(jaxbf16 LANGUAGES NONE)

function(stop_for_lack_of what remedy)
  message(FATAL_ERROR
    "jaxbf16's CUDA extension needs ${what}, and the build found none. Do one of these:\n"
    " - ${remedy}\n"
    " - Set JAXBF16_PURE_PYTHON=1 to install without the extension. All ops then run in plain JAX.")
endfunction()

function(ask_python variable code)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "${code}"
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

if(NOT CMAKE_CXX_COMPILER)
  include(CheckLanguage)
  check_language(CXX)
  set(HAS_COMPILER "${CMAKE_CXX_COMPILER}")
  # The check keeps only the first word of CXX, so enable_language must look for itself.
  unset(CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)
  if(NOT HAS_COMPILER)
    stop_for_lack_of("a C++17 compiler" "Install a compiler, such as g++, or name one in CXX.")
  endif()
endif()

# NVIDIA's wheels come first, then a toolkit whose nvcc is on PATH.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
ask_python(CUDA_WHEELS "import sys; print(*(p + '/nvidia/cu13' for p in sys.path if p), sep=';')")
find_program(CMAKE_CUDA_COMPILER nvcc HINTS ${CUDA_WHEELS} PATH_SUFFIXES bin)
if(NOT CMAKE_CUDA_COMPILER)
  stop_for_lack_of("CUDA 13's nvcc"
    "Put a CUDA 13 toolkit's nvcc on PATH, or drop --no-build-isolation to have one fetched.")
endif()

enable_language(CXX)
find_package(Python 3.11 COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
if(NOT Python_FOUND)
  stop_for_lack_of("Python's headers" "Install them. Debian and Ubuntu call them python3-dev.")
endif()

# Left alone, nvcc ignores CXX and takes the gcc on PATH. It cannot take a command of several words.
if(NOT CMAKE_CUDA_HOST_COMPILER AND NOT CMAKE_CXX_COMPILER_ARG1)
  set(CMAKE_CUDA_HOST_COMPILER "${CMAKE_CXX_COMPILER}")
endif()
cmake_path(SET CUDA_LIB NORMALIZE "${CMAKE_CUDA_COMPILER}/../../lib")
string(APPEND CMAKE_CUDA_FLAGS " -L\"${CUDA_LIB}\"")  # The wheel's nvcc looks only in lib64.
set(CMAKE_CUDA_ARCHITECTURES 90a-real)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)  # So that the extension imports without a driver.
enable_language(CUDA)

# The wheels have no unversioned libcublasLt.so.
set(CUDA_HINTS ${CUDA_WHEELS} ${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT})
find_library(CUBLASLT libcublasLt.so.13 HINTS ${CUDA_HINTS} PATH_SUFFIXES lib lib64 REQUIRED)
find_path(CUBLASLT_INCLUDE cublasLt.h HINTS ${CUDA_HINTS} PATH_SUFFIXES include REQUIRED)

ask_python(nanobind_ROOT "import nanobind; print(nanobind.cmake_dir())")
ask_python(JAXLIB_DIR "import jaxlib; print(jaxlib.__path__[0])")
ask_python(JAXLIB_VERSION "import jaxlib; print(jaxlib.__version__)")

find_package(nanobind CONFIG REQUIRED)
# nanobind applies STABLE_ABI only if the wheel's tag asks for it, and FREE_THREADED only on such a
# Python.
nanobind_add_module(_native NOMINSIZE STABLE_ABI FREE_THREADED)
add_subdirectory(xla_ffi)
target_compile_features(_native PRIVATE cxx_std_17 cuda_std_17)
target_compile_definitions(_native PRIVATE JAXLIB_VERSION="${JAXLIB_VERSION}")
# Device code calls the standard library's constexpr functions.
target_compile_options(_native PRIVATE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers>
  $<$<COMPILE_LANGUAGE:CUDA>:-lineinfo --expt-relaxed-constexpr>)
target_include_directories(_native SYSTEM PRIVATE
  "${JAXLIB_DIR}/include" ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} "${CUBLASLT_INCLUDE}")
target_link_libraries(_native PRIVATE "${CUBLASLT}")
set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN/../nvidia/cu13/lib")

install(TARGETS _native LIBRARY DESTINATION jaxbf16)
