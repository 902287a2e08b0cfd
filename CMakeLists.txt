cmake_minimum_required(VERSION 3.24)
project(jaxbf16 LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

function(ask_python variable code)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "${code}"
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

ask_python(nanobind_ROOT "import nanobind; print(nanobind.cmake_dir())")
ask_python(JAXLIB_DIR "import jaxlib; print(jaxlib.__path__[0])")
ask_python(JAXLIB_VERSION "import jaxlib; print(jaxlib.__version__)")
ask_python(CUDA_WHEELS "import sys; print(*(p + '/nvidia/cu13' for p in sys.path if p), sep=';')")

# NVIDIA's wheels come first, then a toolkit whose nvcc is on PATH.
find_program(CMAKE_CUDA_COMPILER nvcc HINTS ${CUDA_WHEELS} PATH_SUFFIXES bin REQUIRED)
file(REAL_PATH "${CMAKE_CUDA_COMPILER}/../.." CUDA_ROOT)
string(APPEND CMAKE_CUDA_FLAGS " -L\"${CUDA_ROOT}/lib\"")  # The wheel's nvcc looks only in lib64.
set(CMAKE_CUDA_ARCHITECTURES 90a-real)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)  # So that the extension imports without a driver.
enable_language(CUDA)

# The wheels have no unversioned libcublasLt.so.
set(CUDA_HINTS ${CUDA_WHEELS} ${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT})
find_library(CUBLASLT libcublasLt.so.13 HINTS ${CUDA_HINTS} PATH_SUFFIXES lib lib64 REQUIRED)
find_path(CUBLASLT_INCLUDE cublasLt.h HINTS ${CUDA_HINTS} PATH_SUFFIXES include REQUIRED)

find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native NOMINSIZE)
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
