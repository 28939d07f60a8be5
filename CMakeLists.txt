cmake_minimum_required(VERSION 3.21)
project(qfuse LANGUAGES C CXX)

option(QFUSE_WERROR "Treat warnings as errors" OFF)
option(QFUSE_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_STRIP_TRAILING_WHITESPACE OUTPUT_VARIABLE nanobind_ROOT)
find_package(nanobind CONFIG REQUIRED)

# A contracted multiply-add would round differently from the reference.
set(flags -Wall -Wextra -ffp-contract=off)
if(QFUSE_WERROR)
  list(APPEND flags -Werror)
endif()
if(QFUSE_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  list(APPEND flags ${sanitizers} -O1 -g1 -fno-omit-frame-pointer)
endif()

nanobind_add_module(_native NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS
  csrc/bindings.cpp csrc/executor/dispatch.c csrc/executor/program.c csrc/executor/threads.c)
target_compile_options(_native PRIVATE ${flags})
target_link_options(_native PRIVATE ${sanitizers})
target_link_libraries(_native PRIVATE Threads::Threads m)

# Compiles the kernels for one instruction set. Only these objects may use its instructions.
function(add_isa name header)
  add_library(isa_${name} OBJECT csrc/executor/isa.c)
  target_compile_definitions(isa_${name} PRIVATE QF_ISA=${name} QF_VECTORS="../isa/${header}")
  target_compile_options(isa_${name} PRIVATE ${flags} -fno-strict-aliasing ${ARGN})
  target_link_libraries(_native PRIVATE isa_${name})
endfunction()

add_isa(portable portable.h)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_isa(avx2 avx2.h -mavx2 -mfma -mno-avx256-split-unaligned-load -mno-avx256-split-unaligned-store)
endif()

install(TARGETS _native LIBRARY DESTINATION qfuse)
# The C export ships these.
install(DIRECTORY csrc/kernels DESTINATION qfuse/csrc)
install(FILES csrc/isa/portable.h DESTINATION qfuse/csrc/isa)
