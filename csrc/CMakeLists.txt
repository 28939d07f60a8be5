# The executor and its kernels, as the library qfuse_executor. Nothing here needs Python.
option(QFUSE_WERROR "Treat warnings as errors" OFF)
option(QFUSE_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)
option(QFUSE_EVERY_ISA "Fail if the compiler cannot build some instruction set" OFF)
set(QFUSE_SKIP_ISAS "" CACHE STRING "Instruction sets to leave out, for a quicker build")

include(CheckCSourceCompiles)
find_package(Threads REQUIRED)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# A contracted multiply-add would round differently from the reference.
set(flags -Wall -Wextra -ffp-contract=off)
if(QFUSE_WERROR)
  list(APPEND flags -Werror)
endif()
if(QFUSE_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  list(APPEND flags ${sanitizers} -O1 -g1 -fno-omit-frame-pointer -DQF_SANITIZED)
endif()

add_library(qfuse_executor STATIC
  executor/dispatch.c executor/formulas.c executor/int16_groups.c executor/program.c
  executor/weight_limits.c platform/clock.c platform/cpu.c platform/hardware.c
  platform/openmp.c platform/system.c platform/threads.c)
target_compile_options(qfuse_executor PUBLIC ${flags})
target_include_directories(qfuse_executor INTERFACE . PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(qfuse_executor PUBLIC Threads::Threads m ${CMAKE_DL_LIBS} ${sanitizers})

# Compiles the kernels for one instruction set. Only these objects may use its instructions.
function(add_isa name header)
  add_library(isa_${name} OBJECT executor/isa.c)
  target_compile_definitions(isa_${name} PRIVATE
    QF_ISA=${name} QF_VECTORS="../microkernels/isa/${header}")
  target_compile_options(isa_${name} PRIVATE ${flags} -fno-strict-aliasing ${ARGN})
  set_property(TARGET qfuse_executor APPEND PROPERTY OFFERS "OFFER(${name})")
  target_sources(qfuse_executor PRIVATE $<TARGET_OBJECTS:isa_${name}>)
endfunction()

# The same, unless the compiler or the assembler is too old for it.
function(try_isa name header)
  if(name IN_LIST QFUSE_SKIP_ISAS)
    return()
  endif()
  list(JOIN ARGN " " CMAKE_REQUIRED_FLAGS)
  check_c_source_compiles("
    #include \"${CMAKE_CURRENT_SOURCE_DIR}/microkernels/isa/${header}\"
    vi sum, a, b;
    int main(void) { sum = vi_dot8(sum, a, b); }" QFUSE_COMPILES_${name})
  if(QFUSE_COMPILES_${name})
    add_isa(${name} ${header} ${ARGN})
  elseif(QFUSE_EVERY_ISA)
    message(FATAL_ERROR "This compiler cannot build the ${name} kernels.")
  else()
    message(WARNING "This compiler cannot build the ${name} kernels, so slower ones will run.")
  endif()
endfunction()

# The table of instruction sets. Of those that a CPU can run, the last is taken.
add_isa(portable portable.h)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx -mavx2 -mfma -mf16c)
  if(CMAKE_C_COMPILER_ID STREQUAL GNU)
    list(APPEND avx -mno-avx256-split-unaligned-load -mno-avx256-split-unaligned-store)
  endif()
  try_isa(avx2 avx2.h ${avx})
  set_source_files_properties(executor/int16_groups.c executor/weight_limits.c
    PROPERTIES COMPILE_OPTIONS -mavx2)
  try_isa(avxvnni avx2.h ${avx} -mavxvnni)
  set(avx512 ${avx} -mavx512f -mavx512bw -mavx512vl -mavx512vnni)
  # It has not run natively. Any CPU that has it has the next too, so only QFUSE_ISA selects it.
  try_isa(amx amx.h ${avx512} -mamx-tile -mamx-int8)
  try_isa(avx512vnni avx512.h ${avx512})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # GCC's early scheduling computes all of a tile's products before it adds any, and spills them.
  if(CMAKE_C_COMPILER_ID STREQUAL GNU)
    set(neon -fno-schedule-insns)
  endif()
  try_isa(neon neon.h ${neon} -march=armv8-a)
  try_isa(neondot neon.h ${neon} -march=armv8.2-a+dotprod)
  try_isa(neoni8mm neon.h ${neon} -march=armv8.2-a+dotprod+i8mm)
endif()

get_target_property(offers qfuse_executor OFFERS)
list(REVERSE offers)
list(JOIN offers "\n" offers)
file(CONFIGURE OUTPUT isas.inc CONTENT "${offers}\n")
