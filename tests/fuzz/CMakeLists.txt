# Any compiler builds the objects, so that they are linted and cannot rot. Only Clang links them.
add_library(json_mutator OBJECT json_mutator.cpp)
target_link_libraries(json_mutator PUBLIC nanhunt_graph nlohmann_json::nlohmann_json)
target_compile_options(json_mutator PRIVATE $<$<CONFIG:Release>:-O0>)

foreach(target reader executor)
  add_library(${target}_entry OBJECT ${target}_fuzzer.cpp)
  target_link_libraries(${target}_entry PUBLIC nanhunt_diagnose nanhunt_report)
  if(NANHUNT_FUZZERS)
    add_executable(${target}_fuzzer)
    target_link_libraries(${target}_fuzzer PRIVATE ${target}_entry json_mutator)
    target_link_options(${target}_fuzzer PRIVATE -fsanitize=fuzzer)
  endif()
endforeach()
