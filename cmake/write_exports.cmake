# Writes the linker's version script to OUT. The library exports the namespace `tensorcall`, and of
# `tensorcall::detail` only what the public headers, and those that the plug-ins include, declare.
cmake_minimum_required(VERSION 3.25)
include("${CMAKE_CURRENT_LIST_DIR}/TensorcallLayout.cmake")

tensorcall_public_headers(headers)
foreach(plugin IN ITEMS mpi nccl)
  tensorcall_includes(transport/collectives/${plugin}.cpp included)
  list(APPEND headers ${included})
endforeach()
# The Python extension uses these too.
list(APPEND headers agent/calls/call_name.h agent/runtime/interruption.h
  autograd/replace_gradient.h autograd/running_pass.h)

# The format leaves namespaces unindented, so their declarations start in the first column.
set(name "([A-Za-z_][A-Za-z0-9_]*)")
foreach(header IN LISTS headers)
  file(READ "${tensorcall_root}/${header}" text)
  string(REGEX REPLACE "\\[\\[[a-z_]+\\]\\] |[][]" "" text "${text}")
  string(REGEX MATCHALL "\n[A-Za-z][^\n;]*" declarations "${text}")
  foreach(line IN LISTS declarations)
    if(line MATCHES "^\n(class|struct) ${name} ")
      list(APPEND names ${CMAKE_MATCH_2})
    elseif(line MATCHES "^\n(extern|inline) [^=(]* ${name}( =.*)?$")
      list(APPEND names ${CMAKE_MATCH_2})
    elseif(line MATCHES "${name}\\(")
      list(APPEND names ${CMAKE_MATCH_1})
    endif()
  endforeach()
endforeach()
list(REMOVE_DUPLICATES names)

# The patterns are for mangled names, in which each identifier follows its length.
set(scopes "[!6]" "6[!d]")
foreach(declared IN LISTS names)
  string(LENGTH ${declared} length)
  list(APPEND scopes 6detail${length}${declared})
endforeach()
# A static variable of an inline function must be one object in a process, whoever declares it.
set(script "{\nglobal:\n  _ZZ*; _ZGV*;\n")
foreach(scope IN LISTS scopes)
  # These are members and functions, with their qualifiers, and then type information.
  foreach(start IN ITEMS "N" "N[KOR]" "NK[OR]" "T[HISVW]N")
    string(APPEND script "  _Z${start}10tensorcall${scope}*;")
  endforeach()
  string(APPEND script "\n")
endforeach()
file(WRITE "${OUT}" "${script}local:\n  *;\n};\n")
