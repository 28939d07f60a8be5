# Builds for Windows x86-64, on any system, with the Clang in the `ziglang` package. The kernels
# need GNU C, which MSVC lacks, and MinGW's GCC misaligns AVX registers on the stack.
if(NOT CMAKE_HOST_WIN32)
  set(CMAKE_SYSTEM_NAME Windows)
  set(CMAKE_SYSTEM_PROCESSOR AMD64)
endif()

find_program(QFUSE_ZIG NAMES python-zig zig REQUIRED)
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES QFUSE_ZIG)
set(CMAKE_C_COMPILER "${QFUSE_ZIG}" cc -target x86_64-windows-gnu)
set(CMAKE_CXX_COMPILER "${QFUSE_ZIG}" c++ -target x86_64-windows-gnu)
set(CMAKE_AR "${QFUSE_ZIG}" CACHE FILEPATH "")
set(CMAKE_USER_MAKE_RULES_OVERRIDE "${CMAKE_CURRENT_LIST_DIR}/zig-rules.cmake")

# Zig builds its runtime libraries at the first link in each mode, so CMake's probes link nothing.
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
set(CMAKE_C_COMPILER_ID_FLAGS_ALWAYS -c)
set(CMAKE_CXX_COMPILER_ID_FLAGS_ALWAYS -c)
