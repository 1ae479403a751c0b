tensorcall_require(ZLIB zlib1g-dev)

# The reading of the data, so that the tests can link it too.
add_library(mnist_data STATIC data.cpp idx.cpp)
target_link_libraries(mnist_data PUBLIC examples_common ZLIB::ZLIB)
set_target_properties(mnist_data PROPERTIES UNITY_BUILD ON)
tensorcall_enable_warnings(mnist_data)

tensorcall_add_program(dist_mnist SOURCES main.cpp LIBRARIES mnist_data TORCH_PCH)
add_dependencies(dist_mnist tensorcall_collectives)
