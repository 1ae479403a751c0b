#include <algorithm>
#include <array>
#include <charconv>
#include <map>

#include <tensorcall/monitor/prometheus.h>
#include <tensorcall/monitor/quoting.h>

namespace tensorcall {
namespace detail {
namespace {

std::string in_seconds(std::chrono::duration<double> time) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), time.count()).ptr};
}

std::string label(const std::string& name, const std::string& value) {
  return "," + name + "=" + quote(value);
}

/// Gathers samples by metric, since those of one must stand together.
class Exposition {
 public:
  void add(const Stats& stats) {
    const std::string self = "worker=" + quote(stats.worker.name);
    add_worker(self, stats);
    add_traffic(self, stats.traffic);
    for (const FunctionStats& function : stats.functions) {
      const std::string labels = self + label("function", function.name);
      add_calls("function_", labels + label("side", "made"), function.made);
      add_calls("function_", labels + label("side", "handled"), function.handled);
    }
    for (const PeerStats& peer : stats.peers) {
      const std::string labels = self + label("peer", peer.worker.name) +
                                 label("peer_rank", std::to_string(peer.worker.rank));
      add_calls("peer_", labels + label("side", "made"), peer.made);
      add_calls("peer_", labels + label("side", "handled"), peer.handled);
      gauge("peer_link", "1 for what carries small messages to a peer.",
            labels + label("link", to_string(peer.path.link)), 1);
      for (const TensorChannel channel : peer.path.channels) {
        gauge("peer_channel", "1 for each channel that carries large tensors.",
              labels + label("channel", to_string(channel)), 1);
      }
    }
  }

  std::string text() const {
    std::string all;
    for (const auto& [name, lines] : metrics_) {
      all += lines;
    }
    return all;
  }

 private:
  void add_worker(const std::string& self, const Stats& stats) {
    gauge("pending_calls", "Calls made here that have no reply yet.", self, stats.pending_calls);
    gauge("owned_rrefs", "Values that live here behind references.", self, stats.owned_rrefs);
    gauge("held_rrefs", "References held here.", self, stats.held_rrefs);
    gauge("autograd_contexts", "Open autograd contexts.", self, stats.autograd_contexts);
    gauge("worker_threads", "How many handlers may run at once.", self, stats.num_worker_threads);
    gauge("live_threads", "The pool's threads.", self, stats.live_threads);
    gauge("busy_threads", "The pool's threads that run a task.", self, stats.busy_threads);
    gauge("queued_tasks", "Tasks that wait for a thread of the pool.", self, stats.queued_tasks);
    gauge("open_streams", "Streams that are produced here.", self, stats.open_streams);
    gauge("published_names", "Names that this worker has published.", self, stats.names.size());
    for (const QueueStats& queue : stats.queues) {
      const std::string labels = self + label("queue", queue.name);
      gauge("queue_items", "Items in a queue that lives here.", labels, queue.size);
      gauge("queue_capacity", "How many items a queue may hold.", labels, queue.capacity);
      gauge("queue_waiting_pushes", "Pushes that wait for room.", labels, queue.waiting_pushes);
      gauge("queue_waiting_pops", "Pops that wait for an item.", labels, queue.waiting_pops);
    }
    for (const auto& [state, name] : {std::pair(CallState::Sent, "sent"),
                                      {CallState::Queued, "queued"},
                                      {CallState::Running, "running"}}) {
      const auto oldest = std::ranges::find(stats.oldest_calls, state, &CallInFlight::state);
      sample("oldest_call_age_seconds", "gauge", "The age of the oldest call in flight, or 0.",
             self + label("state", name),
             in_seconds(oldest == stats.oldest_calls.end() ? Duration() : oldest->age));
    }
  }

  void add_traffic(const std::string& self, const Traffic& traffic) {
    for (const auto& [way, messages] : {std::pair("ring", traffic.ring_messages),
                                        {"socket", traffic.link_messages - traffic.ring_messages},
                                        {"pipe", traffic.pipe_messages},
                                        {"process_group", traffic.process_group_messages}}) {
      counter("sent_messages_total", "Messages sent to peers.", self + label("way", way), messages);
    }
    for (const auto& [way, bytes] : {std::pair("pipe", traffic.pipe_bytes),
                                     {"direct_read", traffic.direct_bytes},
                                     {"link", traffic.link_bytes}}) {
      counter("sent_bulk_bytes_total", "Bytes sent of messages that fit no frame.",
              self + label("way", way), bytes);
    }
    for (const auto& [way, bytes] :
         {std::pair("device_channel", traffic.device_bytes), {"staged", traffic.staged_bytes}}) {
      counter("sent_device_bytes_total", "Bytes sent of tensors on devices.",
              self + label("way", way), bytes);
    }
  }

  void add_calls(const std::string& by, const std::string& labels, const CallStats& calls) {
    if (calls.calls + calls.in_flight == 0) {
      return;
    }
    counter(by + "calls_total", "Calls that are over.", labels, calls.calls);
    counter(by + "errors_total", "Calls that failed.", labels, calls.errors);
    counter(by + "sent_bytes_total", "Bytes sent for calls.", labels, calls.bytes_sent);
    counter(by + "received_bytes_total", "Bytes received for calls.", labels, calls.bytes_received);
    gauge(by + "calls_in_flight", "Calls that are not over.", labels, calls.in_flight);
    gauge(by + "calls_queued", "Calls that wait for a thread or a turn.", labels, calls.queued);
    sample(by + "queued_seconds_total", "counter", "Time that calls spent queued.", labels,
           in_seconds(calls.time_queued));

    const Latency& latency = calls.latency;
    const auto summary = [&](const std::string& more, const std::string& value, const char* part) {
      sample(by + "latency_seconds", "summary", "How long calls took, since the worker started.",
             labels + more, value, part);
    };
    for (const auto& [quantile, time] : {std::pair("0.5", latency.p50),
                                         {"0.9", latency.p90},
                                         {"0.99", latency.p99},
                                         {"1", latency.max}}) {
      summary(label("quantile", quantile), calls.calls == 0 ? "NaN" : in_seconds(time), "");
    }
    summary("", in_seconds(latency.total), "_sum");
    summary("", std::to_string(calls.calls), "_count");
  }

  void gauge(const std::string& name, const char* help, const std::string& labels, uint64_t value) {
    sample(name, "gauge", help, labels, std::to_string(value));
  }

  void counter(const std::string& name, const char* help, const std::string& labels,
               uint64_t value) {
    sample(name, "counter", help, labels, std::to_string(value));
  }

  void sample(const std::string& name, const char* type, const char* help,
              const std::string& labels, const std::string& value, const char* part = "") {
    const std::string metric = "tensorcall_" + name;
    std::string& lines = metrics_[metric];
    if (lines.empty()) {
      lines = "# HELP " + metric + " " + help + "\n# TYPE " + metric + " " + type + "\n";
    }
    lines += metric + part + "{" + labels + "} " + value + "\n";
  }

  std::map<std::string, std::string> metrics_;
};

}  // namespace
}  // namespace detail

std::string to_prometheus(const Stats& stats) {
  return to_prometheus(std::vector{stats});
}

std::string to_prometheus(const std::vector<Stats>& workers) {
  detail::Exposition exposition;
  for (const Stats& stats : workers) {
    exposition.add(stats);
  }
  return exposition.text();
}

}  // namespace tensorcall
