target_sources(tensorcall PRIVATE codec.cpp error.cpp frame.cpp reader.cpp tensor_codec.cpp writer.cpp)
