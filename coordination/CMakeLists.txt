target_sources(tensorcall PRIVATE
  broadcast.cpp
  coordinator.cpp
  functions.cpp
  generator.cpp
  items.cpp
  name_service.cpp
  queue.cpp
  queue_state.cpp
  remote_stream.cpp
  stream_producer.cpp)
