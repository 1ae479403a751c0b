// Hundreds of workers on one host as forks of one process, and thousands in memory.

#include <iostream>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <ATen/ops/full.h>

#include <tensorcall/rpc/rpc.h>
#include <tensorcall/rpc/start.h>
#include <tensorcall/transport/connection/event_loop.h>

#include "support/expect.h"
#include "support/sanitized.h"
#include "support/support.h"
#include "support/threads.h"

namespace tensorcall::test {
namespace {

int64_t last_byte_of(const at::Tensor& bytes) {
  return bytes.const_data_ptr<uint8_t>()[bytes.numel() - 1];
}

void call_the_hub(Setup worker) {
  worker.registry.add<&last_byte_of>();
  Agent agent = worker.start();
  const at::Tensor bytes = at::full({256 << 10}, worker.rank % 256, at::kByte);
  expect(agent.rpc_sync<&last_byte_of>(0, bytes) == worker.rank % 256, "the hub got other bytes");
  agent.barrier();
  agent.shutdown();
}

/// The arguments are the world size, the soft and the hard limit on descriptors, and the shortcuts.
int run_hub_and_spokes(const Process::Arguments& arguments) {
  const int size = std::stoi(arguments[0]);
  const rlimit limit{std::stoul(arguments[1]), std::stoul(arguments[2])};
  expect(::setrlimit(RLIMIT_NOFILE, &limit) == 0, "cannot set the limit");
  const FreePort port;
  const std::string init_method = port.init_method();
  for (int rank = 0; rank < size; ++rank) {
    if (detail::check_call(::fork(), "fork") == 0) {
      ::prctl(PR_SET_PDEATHSIG, SIGKILL);
      try {
        Setup worker(rank, size, init_method);
        worker.options.same_host_shortcuts = arguments[3] == "1";
        call_the_hub(worker);
      } catch (const std::exception& error) {
        std::cerr << "rank " + std::to_string(rank) + ": " + error.what() + "\n";
        ::_exit(1);
      }
      ::_exit(0);
    }
  }
  for (int status = 0; ::wait(&status) > 0;) {
    expect(status == 0, "a worker has failed");
  }
  return 0;
}

int start_under_low_limit(const Process::Arguments& /*arguments*/) {
  const rlimit limit{100, 100};
  expect(::setrlimit(RLIMIT_NOFILE, &limit) == 0, "cannot set the limit");
  const auto error =
      error_of<UsageError>([] { Setup(0, 200, FreePort().init_method()).start().shutdown_now(); });
  expect(Mentions({"199 peers", "allows 100", "ulimit -Hn"}).match(error), error.what());
  return 0;
}

/// Hands each message over on one thread, and counts them.
class Post {
 public:
  explicit Post(int size) : receivers_(size) {}

  std::unique_ptr<detail::Transport> transport_of(int rank) {
    return std::make_unique<Box>(*this, rank);
  }
  int64_t messages() const { return messages_; }

 private:
  class Box final : public detail::Transport {
   public:
    Box(Post& post, int rank) : post_(post), rank_(rank) {}

    void start(Receiver& receiver) override { set_receiver(&receiver); }
    void close() override { set_receiver(nullptr); }
    Traffic traffic() const override { return {}; }

    void send(detail::Rank to, detail::Message message) override {
      ++post_.messages_;
      post_.loop_.post([&post = post_, from = rank_, to, message = std::move(message)]() mutable {
        if (Receiver* receiver = post.receivers_[to]) {
          receiver->on_message(from, std::move(message));
        }
      });
    }

   private:
    void set_receiver(Receiver* receiver) {
      post_.loop_.post(
          [&post = post_, rank = rank_, receiver] { post.receivers_[rank] = receiver; });
      post_.loop_.finish_tasks();
    }

    Post& post_;
    const int rank_;
  };

  std::vector<detail::Transport::Receiver*> receivers_;  // It belongs to the loop.
  std::atomic<int64_t> messages_ = 0;
  detail::EventLoop loop_{"post"};
};

int64_t twice_the_rank(int64_t rank) {
  return 2 * rank;
}

void check_messages_grow_with_group(int size) {
  Post post(size);
  std::deque<Setup> setups;
  std::vector<WorkerInfo> workers;
  for (int rank = 0; rank < size; ++rank) {
    Setup& setup = setups.emplace_back(rank, size, "");
    setup.options.status = false;
    setup.registry.add<&twice_the_rank>();
    workers.push_back({setup.name, rank});
  }
  std::vector<Agent> agents;
  agents.reserve(size);
  for (const Setup& setup : setups) {
    agents.push_back(detail::start_agent_over(post.transport_of(setup.rank), workers, setup.rank,
                                              setup.registry, setup.options));
  }
  const auto messages_each_for = [&](const std::function<void(Agent&, int)>& action) {
    const int64_t before = post.messages();
    in_parallel(size, [&](int rank) { action(agents[rank], rank); });
    return static_cast<double>(post.messages() - before) / size;
  };
  CHECK(messages_each_for([](Agent& agent, int rank) {
          expect(agent.rpc_sync<&twice_the_rank>(0, rank) == 2 * rank, "the hub is wrong");
        }) <= 2);
  CHECK(messages_each_for([](Agent& agent, int) { agent.barrier(); }) <= 4);
  CHECK(messages_each_for([](Agent& agent, int) { agent.shutdown(); }) <= 16);
}

}  // namespace

TEST_CASE("Calling a hub, meeting and stopping take a few messages for each worker", "[scale]") {
  check_messages_grow_with_group(128);
}

// This takes gigabytes, so it runs only when it is asked for by its tag.
TEST_CASE("That holds for 4,096 workers", "[.thousands]") {
  check_messages_grow_with_group(4096);
}

#if TENSORCALL_WITH_TENSORPIPE
TEST_CASE("Hundreds of workers start, call one hub, meet and stop", "[rendezvous][scale]") {
  if (kSanitized) {
    SKIP("a sanitizer's memory would not fit so many");
  }
  SECTION("500 on the defaults, where the soft limit on descriptors has to rise") {
    CHECK(Process(run_hub_and_spokes, {"500", "256", "4096", "1"}).wait() == 0);
  }
  SECTION("200 as between hosts, under a hard limit of 1024") {
    CHECK(Process(run_hub_and_spokes, {"200", "1024", "1024", "0"}).wait() == 0);
  }
}
#endif

TEST_CASE("A hard limit on descriptors that cannot do is an error at start-up", "[rendezvous]") {
  CHECK(Process(start_under_low_limit).wait() == 0);
}

}  // namespace tensorcall::test
