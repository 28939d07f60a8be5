cmake_minimum_required(VERSION 3.21)
project(qfuse LANGUAGES C CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_STRIP_TRAILING_WHITESPACE OUTPUT_VARIABLE nanobind_ROOT)
find_package(nanobind CONFIG REQUIRED)

add_subdirectory(csrc)
nanobind_add_module(_native STABLE_ABI NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS csrc/bindings.cpp)
target_link_libraries(_native PRIVATE qfuse_executor)

install(TARGETS _native LIBRARY DESTINATION qfuse)
# The C export ships these.
install(DIRECTORY csrc/microkernels csrc/operators DESTINATION qfuse/csrc)
install(FILES csrc/arguments.h DESTINATION qfuse/csrc)
