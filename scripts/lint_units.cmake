# Writes BUILD_DIR/lint/: a unity file for each top-level folder and each folder of tests/, and their
# compile commands. clang-tidy then reads libtorch's headers once a unit, not once a file.
# FOLDERS, if not empty, keeps only the sources under those folders.
cmake_minimum_required(VERSION 3.25)

get_filename_component(root "${CMAKE_CURRENT_LIST_DIR}/.." ABSOLUTE)
set(out "${BUILD_DIR}/lint")
file(REMOVE_RECURSE "${out}")
list(TRANSFORM FOLDERS REPLACE "^\\./|/$" "")
list(JOIN FOLDERS "|" wanted)

file(READ "${BUILD_DIR}/compile_commands.json" database)
string(JSON count LENGTH "${database}")
math(EXPR last "${count} - 1")
foreach(index RANGE ${last})
  string(JSON source GET "${database}" ${index} file)
  string(JSON command GET "${database}" ${index} command)
  set(parts "${source}")
  if(source MATCHES "/Unity/")  # One of the library's own unity files, which each hold one folder.
    file(STRINGS "${source}" parts REGEX "^#include")
    list(TRANSFORM parts REPLACE "^#include \"|\"$" "")
    list(GET parts 0 source)
  endif()
  file(RELATIVE_PATH path "${root}" "${source}")
  if(path MATCHES "^build(-[^/]*)?/" OR (wanted AND NOT path MATCHES "^(${wanted})/"))
    continue()
  endif()
  string(REGEX MATCH "^(tests/[^/]+/|[^/]+/)" folder "${path}")
  if(path MATCHES "/(without_tensorpipe|other_binary|nccl).cpp$")
    set(folder "${CMAKE_MATCH_1}/")  # These clash with their neighbours on purpose.
  endif()
  string(MAKE_C_IDENTIFIER "${folder}unit" unit)
  list(APPEND units ${unit})
  foreach(part IN LISTS parts)
    if(NOT part IN_LIST seen)
      list(APPEND seen "${part}")
      file(APPEND "${out}/${unit}.cpp"
        "#define main main_${index}\n#include \"${part}\"\n#undef main\n")
    endif()
  endforeach()

  separate_arguments(words UNIX_COMMAND "${command}")
  list(GET words 0 compiler)
  string(REPLACE ";-isystem;" ";-isystem" words "${words}")
  list(FILTER words INCLUDE REGEX "^-(D|I|isystem|std=)")
  list(APPEND ${unit}_flags ${words})
  if(command MATCHES "tensorcall_(test|program)_pch")
    list(APPEND ${unit}_flags -include${root}/tests/catch_and_torch.h)
    set(header_flags ${words})
    list(FILTER header_flags EXCLUDE REGEX "^-D")
  endif()
endforeach()
if(NOT units)
  message(FATAL_ERROR "The build compiles no source under: ${FOLDERS}")
endif()

# conda's compiler searches its environment by itself, so CMake leaves that folder out.
get_filename_component(prefix "${compiler}/../.." ABSOLUTE)
if(EXISTS "${prefix}/conda-meta")
  set(implied "-isystem${prefix}/include")
endif()

# Precompiling <torch/torch.h> halves the time of the units that include it. That takes the Clang of
# clang-tidy's own version, which conda-forge has and PyPI has not.
if(header_flags AND EXISTS "${prefix}/bin/clang++-22")
  set(precompiled -include-pch "${out}/catch_and_torch.pch")
  execute_process(COMMAND_ERROR_IS_FATAL ANY
    COMMAND "${prefix}/bin/clang++-22" --no-default-config -DNDEBUG ${header_flags} ${implied}
      -fpch-instantiate-templates -x c++-header "${root}/tests/catch_and_torch.h"
      -o "${out}/catch_and_torch.pch")
endif()

list(REMOVE_DUPLICATES units)
foreach(unit IN LISTS units)
  set(words "${compiler}" --no-default-config ${${unit}_flags} ${implied} -c ${unit}.cpp)
  if(words MATCHES "catch_and_torch")
    list(APPEND words ${precompiled})
  endif()
  list(REMOVE_DUPLICATES words)
  list(TRANSFORM words REPLACE "([\"\\\\])" "\\\\\\1")
  list(JOIN words "\", \"" arguments)
  list(APPEND entries
    "{\"directory\": \"${out}\", \"file\": \"${unit}.cpp\", \"arguments\": [\"${arguments}\"]}")
endforeach()
list(JOIN entries ",\n" entries)
file(WRITE "${out}/compile_commands.json" "[${entries}]\n")
