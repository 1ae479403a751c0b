tensorcall_add_test(wire_tests
  SOURCES codec_test.cpp everyday_types_test.cpp frame_test.cpp tensor_codec_test.cpp ONE_PROCESS)
