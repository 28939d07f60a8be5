# The replay program, on the project's own build of the executor.
cmake_minimum_required(VERSION 3.21)
project(replay LANGUAGES C)
option(ON_SIMDE "Compute the VNNI and AVX-512 intrinsics with AVX2" OFF)

add_subdirectory(../../../csrc executor)
add_executable(replay replay.c)
target_link_libraries(replay PRIVATE qfuse_executor)

if(ON_SIMDE)
  foreach(target qfuse_executor isa_avxvnni isa_avx512vnni)
    get_target_property(options ${target} COMPILE_OPTIONS)
    list(FILTER options EXCLUDE REGEX "^-mavx(512|vnni)")
    set_target_properties(${target} PROPERTIES COMPILE_OPTIONS "${options}")
    target_compile_options(${target} PRIVATE -O1 -w -Wno-psabi -include ${PROJECT_SOURCE_DIR}/simde.h)
  endforeach()
endif()
