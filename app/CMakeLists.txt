file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(nanhunt ${sources})
target_link_libraries(nanhunt PRIVATE nanhunt_audit nanhunt_checkpoint nanhunt_diff nanhunt_record
                                      nanhunt_reduce nanhunt_report CLI11::CLI11)
target_compile_definitions(nanhunt PRIVATE NANHUNT_VERSION="${PROJECT_VERSION}")
set_target_properties(nanhunt PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
# CLI11 is slow to optimise. Not -O0, though: the linker takes its copies of shared templates from
# here, for the libraries too.
target_compile_options(nanhunt PRIVATE $<$<CONFIG:Release>:-O1>)
