file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(symmem_tests ${sources})
target_link_libraries(symmem_tests PRIVATE symmem_collectives symmem_signals)
add_test(NAME symmem_tests COMMAND symmem_tests)
