tensorcall_add_test(train_test
  SOURCES checkpoint_test.cpp libtorch_modules_test.cpp module_test.cpp optimizer_test.cpp
    output_file_test.cpp pipeline_step_test.cpp pipeline_test.cpp resume_test.cpp
    safetensors_test.cpp state_dict_test.cpp step_test.cpp stored_state_test.cpp
  LIBRARIES tensorcall_test_support OWN_MAIN ONE_PROCESS TIMEOUT 300)
target_compile_definitions(train_test PRIVATE DATA_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}/data")

add_test(NAME train.options_are_all_known
  COMMAND "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}"
    "-DINCLUDES=$<TARGET_PROPERTY:train_test,INCLUDE_DIRECTORIES>"
    -P "${CMAKE_CURRENT_SOURCE_DIR}/known_options.cmake")
