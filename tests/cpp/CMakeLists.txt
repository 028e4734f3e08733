file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_executable(symmem_tests ${sources})
target_include_directories(symmem_tests PRIVATE . ..)
# It has CUDA's macros and pragmas, and the GPU lets any type alias any other.
set_source_files_properties(collectives/test_cuda_protocol.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
                            COMPILE_OPTIONS "-fno-strict-aliasing;-Wno-unknown-pragmas")
target_link_libraries(symmem_tests PRIVATE symmem_engine symmem_signals)
add_test(NAME symmem_tests COMMAND symmem_tests)
