# Zig's archiver is a subcommand, and its linker writes no dependency files.
foreach(language C CXX)
  set(CMAKE_${language}_CREATE_STATIC_LIBRARY "<CMAKE_AR> ar rcs <TARGET> <OBJECTS>")
endforeach()
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
