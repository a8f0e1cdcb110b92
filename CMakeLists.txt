# For those who build with CMake. Every step is the Makefile's.
cmake_minimum_required(VERSION 3.16)
project(keel LANGUAGES C)
include(GNUInstallDirs)

find_program(KEEL_MAKE NAMES gmake make)
find_program(KEEL_GO go PATHS /usr/local/go/bin)
if(NOT KEEL_MAKE OR NOT KEEL_GO)
  message(FATAL_ERROR "Keel needs GNU make and Go on the PATH")
endif()

# An outer make's flags and job server mean nothing to this one.
set(make "${CMAKE_COMMAND}" -E env MAKEFLAGS= "${KEEL_MAKE}" --no-print-directory -C "${PROJECT_SOURCE_DIR}"
  "OUT=${PROJECT_BINARY_DIR}" "GO=${KEEL_GO}" "CC=${CMAKE_C_COMPILER}")
# The Makefile here would be overwritten.
if(PROJECT_BINARY_DIR STREQUAL PROJECT_SOURCE_DIR)
  message(FATAL_ERROR "Build in a directory of its own: cmake -B build/out/cmake")
endif()

add_custom_target(keel ALL COMMAND ${make} all USES_TERMINAL VERBATIM)

enable_testing()
foreach(target demo test)
  add_test(NAME keel-${target} COMMAND ${make} ${target})
endforeach()

# The prefix is read at install time, so that "cmake --install --prefix" works. DESTDIR comes from the environment.
install(CODE "
  set(make [[${make}]])
  get_filename_component(prefix \"\${CMAKE_INSTALL_PREFIX}/\" ABSOLUTE)
  get_filename_component(bin [[${CMAKE_INSTALL_BINDIR}]] ABSOLUTE BASE_DIR \"\${prefix}\")
  get_filename_component(lib [[${CMAKE_INSTALL_LIBDIR}]] ABSOLUTE BASE_DIR \"\${prefix}\")
  get_filename_component(doc [[${CMAKE_INSTALL_DOCDIR}]] ABSOLUTE BASE_DIR \"\${prefix}\")
  execute_process(COMMAND \${make} --assume-old=all install \"BINDIR=\${bin}\" \"LIBDIR=\${lib}\" \"DOCDIR=\${doc}\" RESULT_VARIABLE status)
  if(status)
    message(FATAL_ERROR \"make install failed\")
  endif()
")
