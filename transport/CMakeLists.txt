target_sources(tensorcall PRIVATE
  auth.cpp
  buffer_pool.cpp
  environment.cpp
  log.cpp
  rendezvous.cpp
  socket.cpp
  store.cpp
  time.cpp)

if(TENSORCALL_WITH_TENSORPIPE)
  target_sources(tensorcall PRIVATE
    tensorpipe/handshake.cpp
    tensorpipe/link.cpp
    tensorpipe/links.cpp
    tensorpipe/pipe.cpp
    tensorpipe/pipe_factory.cpp
    tensorpipe/pipes.cpp
    tensorpipe/poller.cpp
    tensorpipe/resequencer.cpp
    tensorpipe/tensorpipe_transport.cpp)
endif()
