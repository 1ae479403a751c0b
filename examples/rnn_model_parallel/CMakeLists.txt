# The text handling, so that the tests can link it too.
add_library(rnn_corpus STATIC corpus.cpp harbour_log.cpp words.cpp)
target_link_libraries(rnn_corpus PUBLIC examples_common)
tensorcall_enable_warnings(rnn_corpus)

tensorcall_add_program(rnn_model_parallel SOURCES main.cpp LIBRARIES rnn_corpus TORCH_PCH)
