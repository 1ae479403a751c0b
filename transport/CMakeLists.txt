target_sources(tensorcall PRIVATE
  heartbeat.cpp
  path.cpp
  shared_file.cpp
  bulk/buffer_pool.cpp
  bulk/manifest.cpp
  bulk/shared_snapshot.cpp
  bulk/staging.cpp
  collectives/collectives.cpp
  connection/connection.cpp
  connection/event_loop.cpp
  connection/handshake.cpp
  connection/listener.cpp
  connection/tls.cpp
  process_group/exchange.cpp
  process_group/gloo.cpp
  process_group/group_failure.cpp
  process_group/peer_channel.cpp
  process_group/process_group_transport.cpp
  process_group/secure_exchange.cpp
  rendezvous/addressing.cpp
  rendezvous/directory.cpp
  rendezvous/group_store.cpp
  rendezvous/rendezvous.cpp
  rendezvous/store.cpp
  rendezvous/store_client.cpp
  rendezvous/store_location.cpp
  rendezvous/store_server.cpp)

find_path(TENSORCALL_UV_INCLUDE_DIR uv.h DOC "The folder that holds libuv's uv.h")
if(NOT TENSORCALL_UV_INCLUDE_DIR)
  message(FATAL_ERROR "tensorcall needs libuv. Install it (Debian 13: libuv1-dev; conda-forge: "
    "libuv) or add its prefix to CMAKE_PREFIX_PATH. With micromamba on the PATH, ./dev installs "
    "everything itself.")
endif()

# What the library's objects need beside libtorch. The tests link those objects again.
add_library(tensorcall_network INTERFACE IMPORTED GLOBAL)
target_include_directories(tensorcall_network INTERFACE "${TENSORCALL_UV_INCLUDE_DIR}")
target_link_libraries(tensorcall_network INTERFACE OpenSSL::SSL)
target_link_libraries(tensorcall PRIVATE tensorcall_network)

# Most builds of libtorch export a copy of libuv, under the same names. With a second copy in the
# process, the loader would bind calls inside one to functions of the other. So that copy is the one
# that is used, whose ABI is that of any libuv 1.x.
try_compile(torch_exports_libuv SOURCE_FROM_CONTENT uv.cpp
  "extern \"C\" int uv_poll_init(); int main() { return uv_poll_init(); }"
  LINK_LIBRARIES tensorcall::torch NO_CACHE)
if(NOT torch_exports_libuv)
  find_library(TENSORCALL_UV_LIBRARY uv REQUIRED DOC "libuv, for a libtorch that exports none")
  target_link_libraries(tensorcall_network INTERFACE "${TENSORCALL_UV_LIBRARY}")
endif()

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
    connection/multiplexer.cpp
    connection/port.cpp
    link/incoming_bulk.cpp
    link/link.cpp
    link/link_writer.cpp
    link/links.cpp
    link/poller.cpp
    link/resequencer.cpp
    link/ring.cpp
    link/socket_writer.cpp
    tensorpipe/device_channels.cpp
    tensorpipe/device_pipes.cpp
    tensorpipe/guarded_channel.cpp
    tensorpipe/pipe.cpp
    tensorpipe/pipe_network.cpp
    tensorpipe/pipes.cpp
    tensorpipe/tensorpipe_transport.cpp)
  if(TENSORCALL_WITH_CUDA)
    target_sources(tensorcall PRIVATE tensorpipe/cuda_channels.cpp)
  endif()
else()
  target_sources(tensorcall PRIVATE tensorpipe/without_tensorpipe.cpp)
endif()
