# Builds for macOS arm64 on Linux, to check that the sources compile and link. Released wheels are
# built on a Mac, with Apple's Clang.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)

find_program(QFUSE_ZIG NAMES python-zig zig REQUIRED)
set(CMAKE_C_COMPILER "${CMAKE_CURRENT_LIST_DIR}/zig-macos" "${QFUSE_ZIG}" cc)
set(CMAKE_CXX_COMPILER "${CMAKE_CURRENT_LIST_DIR}/zig-macos" "${QFUSE_ZIG}" c++)
set(CMAKE_AR "${QFUSE_ZIG}" CACHE FILEPATH "")
set(CMAKE_INSTALL_NAME_TOOL true CACHE FILEPATH "")
set(CMAKE_USER_MAKE_RULES_OVERRIDE "${CMAKE_CURRENT_LIST_DIR}/zig-rules.cmake")

# Zig builds its runtime libraries at the first link in each mode, so CMake's probes link nothing.
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
set(CMAKE_C_COMPILER_ID_FLAGS_ALWAYS -c)
set(CMAKE_CXX_COMPILER_ID_FLAGS_ALWAYS -c)
