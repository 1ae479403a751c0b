// The benchmark's round trip on gRPC's synchronous C++ API, over loopback and without TLS.

#include <array>
#include <grpcpp/grpcpp.h>
#include <memory>
#include <unistd.h>

#include "echo.grpc.pb.h"
#include "harness.h"

namespace bench {
namespace {

constexpr int kUnlimited = -1;

class MirrorService final : public Mirror::Service {
  grpc::Status Echo(grpc::ServerContext* /*context*/, const Payload* request,
                    Payload* reply) override {
    reply->set_data(request->data());
    return grpc::Status::OK;
  }
};

void serve(int port_pipe) {
  MirrorService service;
  int port = 0;
  const auto server = grpc::ServerBuilder()
                          .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port)
                          .SetMaxReceiveMessageSize(kUnlimited)
                          .RegisterService(&service)
                          .BuildAndStart();
  if (!server) {
    throw std::runtime_error("the gRPC server did not start");
  }
  checked(::write(port_pipe, &port, sizeof port), "write");
  server->Wait();
}

std::unique_ptr<Mirror::Stub> connect(int port) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kUnlimited);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  return Mirror::NewStub(grpc::CreateCustomChannel("ipv4:127.0.0.1:" + std::to_string(port),
                                                   grpc::InsecureChannelCredentials(), arguments));
}

Samples round_trip(Mirror::Stub& server, std::int64_t size, Budget budget) {
  Payload request;
  request.set_data(payload_of(size));
  const auto echo = [&] {
    grpc::ClientContext context;
    Payload reply;
    if (const grpc::Status status = server.Echo(&context, request, &reply); !status.ok()) {
      throw std::runtime_error("a gRPC call failed: " + status.error_message());
    }
    return reply;
  };
  return measure(budget, echo,
                 [&](const Payload& reply) { return reply.data() == request.data(); });
}

void run(const Job& job) {
  std::array<int, 2> ends{};
  checked(::pipe(ends.data()), "pipe");
  const Fork server([&] { serve(ends[1]); });
  ::close(ends[1]);
  int port = 0;
  if (checked(::read(ends[0], &port, sizeof port), "read") == 0) {
    throw std::runtime_error("the gRPC server gave no port");
  }
  const auto stub = connect(port);
  job.run({{"round_trip",
            [&](std::int64_t size, Budget budget) { return round_trip(*stub, size, budget); }}});
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  return bench::run_program(argc, argv, bench::run);
}
