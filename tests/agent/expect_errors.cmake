# Compiles SOURCE, and fails unless each text that it announces is in an error of the library's own.
list(TRANSFORM INCLUDES PREPEND -I)
execute_process(COMMAND "${COMPILER}" -std=c++20 -fsyntax-only ${FLAGS} ${INCLUDES} "${SOURCE}"
  ERROR_VARIABLE output)
# Source lines are quoted in the output too, so only the errors themselves count.
string(REGEX MATCHALL "error: static.assert[^\n;]*" errors "${output}")

file(STRINGS "${SOURCE}" announcements REGEX "^ +// Says: ")
if(NOT announcements)
  message(FATAL_ERROR "${SOURCE} announces no error")
endif()
foreach(announcement IN LISTS announcements)
  string(REGEX REPLACE ".*Says: " "tensorcall: " text "${announcement}")
  string(FIND "${errors}" "${text}" position)
  if(position EQUAL -1)
    message(FATAL_ERROR "No error says '${text}':\n${output}")
  endif()
endforeach()

file(STRINGS "${SOURCE}" names REGEX "^ +// Names: ")
foreach(name IN LISTS names)
  string(REGEX REPLACE ".*Names: " "" name "${name}")
  string(FIND "${output}" "${name}" position)
  if(position EQUAL -1)
    message(FATAL_ERROR "The compiler does not name ${name}:\n${output}")
  endif()
endforeach()
