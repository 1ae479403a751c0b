# The manual's C++ is compiled from the Markdown itself. CONTRIBUTING.md has the rules for a page.

file(GLOB pages CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}"
  "${PROJECT_SOURCE_DIR}/*.md" "${PROJECT_SOURCE_DIR}/docs/*.md")
list(TRANSFORM pages PREPEND "${PROJECT_SOURCE_DIR}/" OUTPUT_VARIABLE page_files)
set(pages_with_a_program README getting-started)
list(TRANSFORM pages_with_a_program APPEND .cpp OUTPUT_VARIABLE programs)

add_custom_command(OUTPUT extracted BYPRODUCTS fragments.cpp ${programs}
  COMMAND "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}" "-DPAGES=${pages}"
    "-DPROGRAMS=${pages_with_a_program}" "-DOUT=${CMAKE_CURRENT_BINARY_DIR}"
    -P "${CMAKE_CURRENT_SOURCE_DIR}/extract.cmake"
  COMMAND "${CMAKE_COMMAND}" -E touch extracted
  DEPENDS ${page_files} extract.cmake markdown.cmake
  COMMENT "Extracting the manual's code" VERBATIM)
add_custom_target(docs_extract DEPENDS extracted)

# Compiled and never linked, so what a fragment takes for granted needs only a declaration.
add_library(docs_code OBJECT "${CMAKE_CURRENT_BINARY_DIR}/fragments.cpp")
target_link_libraries(docs_code PRIVATE tensorcall_test_settings)
tensorcall_enable_warnings(docs_code)
target_compile_options(docs_code PRIVATE -Wno-unused-variable -Wno-unused-but-set-variable)
_tensorcall_share_header(docs_code tensorcall_test_pch tensorcall_test_settings <catch_and_torch.h>)
add_dependencies(docs_code docs_extract)

# No precompiled header, since a program's own includes must be enough.
foreach(page IN LISTS pages_with_a_program)
  add_executable(docs_${page} "${CMAKE_CURRENT_BINARY_DIR}/${page}.cpp")
  target_link_libraries(docs_${page} PRIVATE tensorcall::tensorcall)
  target_compile_options(docs_${page} PRIVATE -O0)
  tensorcall_enable_warnings(docs_${page})
  add_dependencies(docs_${page} docs_extract)
  add_test(NAME docs.${page}
    COMMAND "${CMAKE_COMMAND}" "-DPROGRAM=$<TARGET_FILE:docs_${page}>"
      "-DEXPECTED=${CMAKE_CURRENT_BINARY_DIR}/${page}.out"
      -P "${CMAKE_CURRENT_SOURCE_DIR}/run_program.cmake")
endforeach()

add_test(NAME docs.links
  COMMAND "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}" "-DPAGES=${pages}"
    -P "${CMAKE_CURRENT_SOURCE_DIR}/links.cmake")
add_test(NAME docs.error_texts
  COMMAND "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}" "-DLAYERS=${TENSORCALL_LAYERS}"
    -P "${CMAKE_CURRENT_SOURCE_DIR}/error_texts.cmake")
add_test(NAME docs.no_block_escapes
  COMMAND "${CMAKE_COMMAND}" "-DOUT=${CMAKE_CURRENT_BINARY_DIR}/bad_pages"
    -P "${CMAKE_CURRENT_SOURCE_DIR}/bad_pages.cmake")

get_directory_property(tests TESTS)
set_tests_properties(${tests} PROPERTIES LABELS docs TIMEOUT 120)
