# The library's folders, and which of its headers are public. scripts/lint_layers.cmake checks both.

# From the lowest up. A file includes only headers of its own folder and of those before it.
set(TENSORCALL_FOLDERS
  base
  wire
  transport transport/connection transport/rendezvous transport/bulk transport/link
  transport/tensorpipe transport/process_group transport/collectives
  agent/runtime agent/typed agent/calls agent/group agent agent/batching agent/telemetry
  rref
  autograd
  coordination
  train/files train/checkpoint train/modules train/optim train/ddp train/pipeline train
  rpc
  monitor
  launch)
list(TRANSFORM TENSORCALL_FOLDERS REPLACE "/.*" "" OUTPUT_VARIABLE TENSORCALL_LAYERS)
list(REMOVE_DUPLICATES TENSORCALL_LAYERS)

cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH tensorcall_root)

# Sets `out` to the files of this tree that `source` includes. All paths start at the root.
function(tensorcall_includes source out)
  cmake_path(GET source PARENT_PATH folder)
  file(STRINGS "${tensorcall_root}/${source}" lines REGEX "^ *# *include")
  set(headers "")
  foreach(line IN LISTS lines)
    if(line MATCHES "[<\"]tensorcall/([^>\"]+)")
      set(header "${CMAKE_MATCH_1}")
    elseif(line MATCHES "\"([^\"]+)\"")
      cmake_path(APPEND folder "${CMAKE_MATCH_1}" OUTPUT_VARIABLE header)
    else()
      continue()
    endif()
    cmake_path(NORMAL_PATH header)
    if(EXISTS "${tensorcall_root}/${header}")
      list(APPEND headers "${header}")
    endif()
  endforeach()
  set(${out} "${headers}" PARENT_SCOPE)
endfunction()

# Sets `out` to tensorcall.h and all that it includes, directly or not. Only these are installed.
function(tensorcall_public_headers out)
  set(public "")
  set(pending tensorcall.h)
  while(pending)
    list(POP_FRONT pending header)
    if(NOT header IN_LIST public)
      list(APPEND public "${header}")
      tensorcall_includes("${header}" headers)
      list(APPEND pending ${headers})
    endif()
  endwhile()
  set(${out} "${public}" PARENT_SCOPE)
endfunction()
