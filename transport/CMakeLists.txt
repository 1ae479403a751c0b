target_sources(tensorcall PRIVATE
  heartbeat.cpp
  path.cpp
  bulk/buffer_pool.cpp
  bulk/manifest.cpp
  bulk/staging.cpp
  collectives/collectives.cpp
  process_group/exchange.cpp
  process_group/gloo.cpp
  process_group/group_failure.cpp
  process_group/peer_channel.cpp
  process_group/process_group_transport.cpp
  rendezvous/addressing.cpp
  rendezvous/directory.cpp
  rendezvous/group_store.cpp
  rendezvous/rendezvous.cpp
  rendezvous/store.cpp
  rendezvous/store_location.cpp)

add_subdirectory(collectives)

# See process_group/gloo_declarations.h. These come first, so that no other Gloo's are picked up.
set(gloo_headers "${PROJECT_BINARY_DIR}/gloo_headers")
foreach(header IN ITEMS algorithm common/error context rendezvous/store transport/device)
  file(CONFIGURE OUTPUT "${gloo_headers}/gloo/${header}.h"
    CONTENT "#include <tensorcall/transport/process_group/gloo_declarations.h>\n")
endforeach()
target_include_directories(tensorcall BEFORE PRIVATE "${gloo_headers}")

if(TENSORCALL_WITH_TENSORPIPE)
  target_sources(tensorcall PRIVATE
    bulk/direct_reads.cpp
    link/handshake.cpp
    link/link.cpp
    link/link_writer.cpp
    link/links.cpp
    link/poller.cpp
    link/resequencer.cpp
    link/ring.cpp
    tensorpipe/device_channels.cpp
    tensorpipe/device_pipes.cpp
    tensorpipe/guarded_channel.cpp
    tensorpipe/pipe.cpp
    tensorpipe/pipe_factory.cpp
    tensorpipe/pipes.cpp
    tensorpipe/tensorpipe_transport.cpp)
  if(TENSORCALL_WITH_CUDA)
    target_sources(tensorcall PRIVATE tensorpipe/cuda_channels.cpp)
  endif()
else()
  target_sources(tensorcall PRIVATE tensorpipe/without_tensorpipe.cpp)
endif()
