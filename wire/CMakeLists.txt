target_sources(tensorcall PRIVATE
  blas_workspace.cpp
  codec.cpp
  dense_tensor.cpp
  devices.cpp
  fence.cpp
  frame.cpp
  reader.cpp
  tensor_codec.cpp
  torch_codecs.cpp
  writer.cpp)
