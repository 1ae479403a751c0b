# Fails if a public declaration of the library is used nowhere in SOURCES. Clang finds both kinds by
# names.query, so overloads count one by one and a comment counts for nothing.
cmake_minimum_required(VERSION 3.25)

if(NOT QUERY)
  message("skipped: there is no clang-query")
  return()
endif()

list(TRANSFORM SOURCES REPLACE ".+" "#include \"api/\\0\"\n")
file(WRITE "${OUT}/all.cpp" ${SOURCES})

# conda's compiler searches its environment by itself, so CMake may leave that folder out.
cmake_path(GET COMPILER PARENT_PATH bin)
if(EXISTS "${bin}/../conda-meta")
  list(APPEND INCLUDES "${bin}/../include")
endif()
list(TRANSFORM INCLUDES PREPEND -I)
list(TRANSFORM DEFINITIONS PREPEND -D)
set(words "${COMPILER}" --no-default-config -std=c++20 -w ${INCLUDES} ${DEFINITIONS} -c all.cpp)
list(JOIN words "\", \"" arguments)
file(WRITE "${OUT}/compile_commands.json"
  "[{\"directory\": \"${OUT}\", \"file\": \"all.cpp\", \"arguments\": [\"${arguments}\"]}]\n")

execute_process(COMMAND "${QUERY}" -p "${OUT}" -f "${CMAKE_CURRENT_LIST_DIR}/names.query" "${OUT}/all.cpp"
  OUTPUT_FILE "${OUT}/matches" ERROR_VARIABLE errors RESULT_VARIABLE failed)
file(STRINGS "${OUT}/matches" public REGEX "\"public\" binds here$")
file(STRINGS "${OUT}/matches" used REGEX "\"used\" binds here$")
if(failed OR errors MATCHES "error:" OR NOT public OR NOT used)
  message(FATAL_ERROR "clang-query failed; see ${OUT}/matches\n${errors}")
endif()

list(TRANSFORM public REPLACE "^.*/include/tensorcall/|: note: .*" "")
list(TRANSFORM used REPLACE "^.*/include/tensorcall/|: note: .*" "")
list(REMOVE_DUPLICATES public)
set(unused ${public})
list(REMOVE_ITEM unused ${used})
if(unused)
  list(JOIN unused "\n  " unused)
  message(FATAL_ERROR "Use these in tests/api/, or move them to detail:\n  ${unused}")
endif()
list(LENGTH public count)
message("All ${count} public declarations are used")
