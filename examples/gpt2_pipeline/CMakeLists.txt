find_path(PCRE2_INCLUDE_DIR pcre2.h)
find_library(PCRE2_LIBRARY pcre2-8)
if(NOT (PCRE2_INCLUDE_DIR AND PCRE2_LIBRARY))
  message(FATAL_ERROR "The GPT-2 example needs PCRE2 10.40 or newer. Install it (Debian 13: "
    "libpcre2-dev), or turn TENSORCALL_BUILD_EXAMPLES off.")
endif()

# The reading of the model's settings and of the text, so that the tests can link it too.
add_library(gpt2_text STATIC config.cpp tokenizer.cpp)
target_include_directories(gpt2_text SYSTEM PRIVATE "${PCRE2_INCLUDE_DIR}")
target_link_libraries(gpt2_text PUBLIC examples_common "${PCRE2_LIBRARY}"
  PRIVATE nlohmann_json::nlohmann_json)
set_target_properties(gpt2_text PROPERTIES UNITY_BUILD ON)
tensorcall_enable_warnings(gpt2_text)

tensorcall_add_program(gpt2_pipeline
  SOURCES corpus.cpp folder.cpp main.cpp LIBRARIES gpt2_text TORCH_PCH)
