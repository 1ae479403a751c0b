# A project of its own, which only ./dev bench builds, so that nothing else needs gRPC.
cmake_minimum_required(VERSION 3.25...4.1)
project(tensorcall_bench_grpc LANGUAGES CXX)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

find_package(CLI11 2 REQUIRED)
find_package(protobuf CONFIG REQUIRED)
find_package(gRPC CONFIG REQUIRED)

add_executable(bench_grpc echo.cpp ../harness.cpp)
set_source_files_properties(../harness.cpp PROPERTIES COMPILE_OPTIONS -O0)
target_compile_features(bench_grpc PRIVATE cxx_std_20)
target_include_directories(bench_grpc PRIVATE .. "${PROJECT_BINARY_DIR}")
target_link_libraries(bench_grpc PRIVATE gRPC::grpc++ protobuf::libprotobuf CLI11::CLI11)

protobuf_generate(TARGET bench_grpc PROTOS echo.proto)
protobuf_generate(TARGET bench_grpc PROTOS echo.proto LANGUAGE grpc
  GENERATE_EXTENSIONS .grpc.pb.h .grpc.pb.cc
  PLUGIN "protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>")
