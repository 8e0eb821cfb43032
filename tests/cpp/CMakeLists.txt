find_package(doctest REQUIRED)
include(${doctest_DIR}/doctest.cmake)
add_library(test_main OBJECT main.cpp)
target_link_libraries(test_main PUBLIC doctest::doctest)

# One program for each folder.
function(nanhunt_test folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_executable(${folder}_test ${sources})
  target_link_libraries(${folder}_test PRIVATE test_main ${ARGN})
  # Compiling the tests takes longer than running them.
  target_compile_options(${folder}_test PRIVATE -O0)
  # A process for each case uses all cores. A name that matched no case must not pass.
  doctest_discover_tests(${folder}_test WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
                         PROPERTIES FAIL_REGULAR_EXPRESSION "test cases: +0 ")
endfunction()

# The slow float64 backend that the others are checked against.
file(GLOB reference_sources CONFIGURE_DEPENDS reference/*.cpp)
add_library(reference_backend STATIC ${reference_sources})
target_include_directories(reference_backend PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(reference_backend PUBLIC nanhunt_kernels)

add_subdirectory(emulator)
nanhunt_test(kernels nanhunt_cpu emulated_cuda reference_backend)
nanhunt_test(diagnose nanhunt_bisect)
nanhunt_test(report nanhunt_report)

add_executable(replay_timer EXCLUDE_FROM_ALL ../gpu/replay_timer.cpp)
target_link_libraries(replay_timer PRIVATE nanhunt_bisect)
