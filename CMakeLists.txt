cmake_minimum_required(VERSION 3.22)

file(STRINGS python/nanhunt/__init__.py version_line REGEX "^__version__ = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(nanhunt VERSION ${version} LANGUAGES C CXX)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS python/nanhunt/__init__.py)

option(NANHUNT_TESTS "Build the C++ tests" ON)
option(NANHUNT_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(NANHUNT_FUZZERS "Build the fuzzers; needs Clang" OFF)
option(NANHUNT_VECTOR_MATHS "Use x86 vector instructions and glibc's vector maths where they exist" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Parsing the standard headers is most of the work on a small file, so each target is one unit.
option(CMAKE_UNITY_BUILD "Compile each folder as one unit" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # Relative paths let checkouts in different folders share the cache.
  set(CMAKE_CXX_COMPILER_LAUNCHER
      ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${CCACHE})
endif()

# A fused multiply-add would hide an overflow that the framework had.
add_compile_options(-ffp-contract=off -fno-math-errno -Wall -Wextra)

include(cmake/instrumentation.cmake)
include(cmake/dependencies.cmake)
add_subdirectory(lib)
add_subdirectory(app)
include(cmake/install.cmake)
if(NANHUNT_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
if(NANHUNT_TESTS OR NANHUNT_FUZZERS)
  add_subdirectory(tests/fuzz)
endif()
