cmake_minimum_required(VERSION 3.19)
project(hloserve LANGUAGES CXX)

set(SANITIZE "" CACHE STRING "Sanitizers to build the kernels with, such as address,undefined")
set(WITHOUT "" CACHE STRING "Instruction sets to leave out of a build for this machine only")

find_package(Python REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0], end='')"
  OUTPUT_VARIABLE jaxlib COMMAND_ERROR_IS_FATAL ANY)
file(GLOB sources CONFIGURE_DEPENDS kernels/cpu/native/*.cc)
# Only this file sees XLA's headers, so a compiler cache keeps the others across environments.
set_source_files_properties(kernels/cpu/native/handlers.cc
                            PROPERTIES COMPILE_OPTIONS "-isystem;${jaxlib}/include")

# As a compile feature, each version of CMake would put it elsewhere, and so miss that cache.
add_compile_options(-std=gnu++20)

# One library for each instruction set; kernels/cpu/library.py picks one at load.
# kernels/cpu/BUILD has the same flags.
function(add_kernels name)
  if(WITHOUT MATCHES "(^| )${name}( |$)")
    return()
  endif()
  add_library(${name} MODULE ${sources})
  set_target_properties(${name} PROPERTIES PREFIX "_")
  # Contraction would let the compiler round one loop differently from its twin.
  # GCC and clang each pass over the one warning option that only the other knows.
  target_compile_options(${name} PRIVATE -O2 -ffp-contract=off -fno-math-errno -fvisibility=hidden
                         -Wall -Wno-psabi -Wno-unknown-warning-option -Wno-maybe-uninitialized
                         ${ARGN})
  target_link_libraries(${name} PRIVATE Threads::Threads)
  if(SANITIZE)
    # With each check inlined and optimised, the unrolled tiles take minutes to compile.
    target_compile_options(${name} PRIVATE -Og -g1 -fsanitize=${SANITIZE} -fno-sanitize-recover=all
                           --param=asan-instrumentation-with-call-threshold=0)
    target_link_options(${name} PRIVATE -fsanitize=${SANITIZE})
  endif()
  install(TARGETS ${name} DESTINATION hloserve/kernels/cpu)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(baseline -msse4.2)
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avxvnni -mavx2 -mfma -mf16c -mavxvnni)
  add_kernels(avx512 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
else()
  add_kernels(baseline)
  add_kernels(dotprod -march=armv8.2-a+dotprod)
endif()
