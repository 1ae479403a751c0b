#include <algorithm>
#include <filesystem>
#include <fstream>
#include <future>
#include <map>
#include <set>
#include <thread>

#include <tensorcall/agent/telemetry/job_label.h>
#include <tensorcall/base/environment.h>
#include <tensorcall/base/error.h>
#include <tensorcall/monitor/inquiry.h>
#include <tensorcall/monitor/status.h>
#include <tensorcall/transport/rendezvous/group_store.h>

namespace tensorcall {
namespace detail {
namespace {

/// What is known of one job. It grows by asking the members that the reports so far name.
class Survey {
 public:
  explicit Survey(std::string id) { job_.id = std::move(id); }

  /// `id` is the member that was asked.
  void add(Rank id, Inquiry inquiry) {
    if (inquiry.report && (job_label(inquiry.report->job) != job_.id || inquiry.report->id != id)) {
      inquiry = {inquiry.place, Inquiry::Outcome::Absent, "is not there"};  // Another has its port.
    }
    if (const auto& report = inquiry.report) {
      job_.init_method = report->place;
      job_.dynamic = report->dynamic;
      for (const StatusMember& member : report->members) {
        Entry& entry = entries_[member.id];
        if (entry.member.loss.empty()) {
          entry.member = member;
          entry.witness = report->stats.worker.name;
        }
      }
    }
    entries_[id].inquiry = std::move(inquiry);
  }

  /// Takes at most two timeouts for each 512 members. The second is for those that just joined.
  JobStatus complete(const std::string& token, Duration timeout) && {
    ask_the_rest(token, timeout);
    ask_the_rest(token, timeout);
    for (auto& [id, entry] : entries_) {
      job_.workers.push_back(describe(std::move(entry)));
    }
    std::ranges::stable_sort(job_.workers, {},
                             [](const WorkerStatus& status) { return status.worker.rank; });
    return std::move(job_);
  }

 private:
  struct Entry {
    StatusMember member = {.worker = {"", -1}};
    /// Who gave `member`.
    std::string witness;
    std::optional<Inquiry> inquiry;
  };

  void ask_the_rest(const std::string& token, Duration timeout) {
    std::vector<Rank> ids;
    std::vector<Inquiry> inquiries;
    for (const auto& [id, entry] : entries_) {
      if (!entry.inquiry && entry.member.loss.empty() && entry.member.endpoint.port != 0) {
        ids.push_back(id);
        inquiries.push_back({entry.member.endpoint});
      }
    }
    make_inquiries(inquiries, token, timeout);
    for (size_t i = 0; i < ids.size(); ++i) {
      add(ids[i], std::move(inquiries[i]));
    }
  }

  static WorkerStatus describe(Entry entry) {
    WorkerStatus status{entry.member.worker};
    const bool is_given_up = !entry.member.loss.empty();
    if (is_given_up) {
      status.state = entry.member.has_left ? WorkerState::Left : WorkerState::Lost;
      status.note = entry.witness + " says: " + entry.member.loss;
    }
    if (!entry.inquiry) {
      status.note = is_given_up ? status.note : "it can only be asked on its own host";
      return status;
    }
    Inquiry& inquiry = *entry.inquiry;
    if (const auto* local = std::get_if<LocalWorker>(&inquiry.place)) {
      status.host = host_name();
      status.process = local->process;
    } else {
      status.host = std::get<Endpoint>(inquiry.place).address;
    }
    if (auto& report = inquiry.report) {
      status.state =
          report->phase == WorkerPhase::Stopping ? WorkerState::Stopping : WorkerState::Alive;
      status.in_shutdown = report->phase == WorkerPhase::AwaitingOthers;
      status.host = report->host;
      status.process = report->process;
      status.stats = std::move(report->stats);
    } else if (!is_given_up && inquiry.outcome == Inquiry::Outcome::Absent) {
      status.state = WorkerState::Lost;
      status.note = "its port is closed: it has died or stopped, or has TENSORCALL_STATUS=0";
    } else if (!is_given_up) {
      status.state =
          inquiry.outcome == Inquiry::Outcome::Silent ? WorkerState::Silent : WorkerState::Unknown;
      status.note = "it " + inquiry.reason;
    }
    return status;
  }

  JobStatus job_;
  std::map<Rank, Entry> entries_;
};

/// 0 if it is not known.
int64_t parent_of(int64_t process) {
  std::ifstream status("/proc/" + std::to_string(process) + "/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("PPid:")) {
      return std::stoll(line.substr(line.find(':') + 1));
    }
  }
  return 0;
}

/// Of the jobs that have a worker here for which `is_wanted` holds, by the job's id.
std::map<std::string, Survey> survey_this_host(
    c10::function_ref<bool(const LocalWorker&)> is_wanted, Duration timeout) {
  const std::vector<LocalWorker> workers = find_local_workers();
  std::set<std::string> jobs;
  for (const LocalWorker& worker : workers) {
    if (is_wanted(worker)) {
      jobs.insert(worker.job);
    }
  }
  std::vector<Inquiry> inquiries;
  for (const LocalWorker& worker : workers) {
    if (jobs.contains(worker.job)) {
      inquiries.push_back({worker});
    }
  }
  make_inquiries(inquiries, {}, timeout);
  std::map<std::string, Survey> surveys;
  for (Inquiry& inquiry : inquiries) {
    if (inquiry.outcome != Inquiry::Outcome::Absent) {
      const auto worker = std::get<LocalWorker>(inquiry.place);
      surveys.try_emplace(worker.job, worker.job).first->second.add(worker.id, std::move(inquiry));
    }
  }
  return surveys;
}

std::vector<Endpoint> read_listings(const StoreLocation& location, const std::string& token) {
  std::vector<StatusListing> listings;
  bool saw_other_token = false;
  // A job with no token has either opted out of one, or has its user's.
  for (const bool has_opted_out : {true, false}) {
    if (listings.empty() && (has_opted_out || token.empty())) {
      GroupStore place(
          {.name = {}, .store = location, .token = token, .allow_unauthenticated = has_opted_out});
      place.connect();
      listings = place.read_as<StatusListing>(kStatusKey);
      saw_other_token = place.saw_other_token();
    }
  }
  if (listings.empty() && saw_other_token) {
    throw UsageError("the job at " + location.to_string() + " has another token");
  }
  return listings.empty() ? std::vector<Endpoint>() : listings.front().endpoints;
}

/// Where to start asking for the job that met at `location`.
std::vector<Endpoint> first_contacts(const StoreLocation& location, const std::string& token,
                                     Duration timeout) {
  // A name server or the file's lock could keep it for any time, so it gets a thread of its own.
  std::packaged_task look_up([=]() -> std::vector<Endpoint> {
    if (location.is_file()) {
      return std::filesystem::is_regular_file(location.path) ? read_listings(location, token)
                                                             : std::vector<Endpoint>();
    }
    return {{address_of_store_host(location.host), location.port}};
  });
  auto endpoints = look_up.get_future();
  std::thread thread(std::move(look_up));
  if (endpoints.wait_for(timeout) == std::future_status::timeout) {
    thread.detach();
    throw TimeoutError("looking up " + location.to_string() + " took over " + to_text(timeout));
  }
  thread.join();
  return endpoints.get();
}

Survey survey_at(const StoreLocation& location, const std::string& token, Duration timeout) {
  std::vector<Inquiry> inquiries;
  for (Endpoint& endpoint : first_contacts(location, token, timeout)) {
    inquiries.push_back({std::move(endpoint)});
  }
  make_inquiries(inquiries, token, timeout);
  const auto first = [&](Inquiry::Outcome outcome) {
    const auto found = std::ranges::find(inquiries, outcome, &Inquiry::outcome);
    return found == inquiries.end() ? nullptr : &*found;
  };
  if (Inquiry* answered = first(Inquiry::Outcome::Answered); answered && answered->report) {
    Survey survey(job_label(answered->report->job));
    const Rank id = answered->report->id;
    survey.add(id, std::move(*answered));
    return survey;
  }
  const std::string job = "the job at " + location.to_string();
  if (const Inquiry* refused = first(Inquiry::Outcome::Refused)) {
    throw UsageError(job + " " + refused->reason);
  }
  // Whoever would answer there may be just the one that is frozen or dead.
  const auto met_there = [place = job_label(location.to_string())](const LocalWorker& worker) {
    return worker.place == place;
  };
  if (auto surveys = survey_this_host(met_there, timeout); !surveys.empty()) {
    return std::move(surveys.begin()->second);
  }
  if (const Inquiry* silent = first(Inquiry::Outcome::Silent)) {
    throw TimeoutError(job + " " + silent->reason +
                       ": it is still starting, the worker at that address is frozen, or UDP does "
                       "not get through; ask on one of the job's hosts, and name no address");
  }
  const Inquiry* failed = first(Inquiry::Outcome::Failed);
  throw PeerLostError(failed != nullptr ? job + " " + failed->reason
                                        : "no job is running at " + location.to_string());
}

}  // namespace
}  // namespace detail

std::string to_string(WorkerState state) {
  switch (state) {
    case WorkerState::Alive:
      return "alive";
    case WorkerState::Stopping:
      return "stopping";
    case WorkerState::Silent:
      return "silent";
    case WorkerState::Lost:
      return "lost";
    case WorkerState::Left:
      return "left";
    case WorkerState::Unknown:
      break;
  }
  return "unknown";
}

std::vector<JobStatus> query_status(const StatusOptions& options) {
  if (options.timeout <= Duration::zero() || options.timeout > std::chrono::hours(24)) {
    throw UsageError("the timeout of a status query must be above zero, and at most a day");
  }
  const std::string token = detail::resolve_token(options.token);
  if (!options.init_method.empty()) {
    if (options.process) {
      throw UsageError("a status query takes an init_method or a process, and not both");
    }
    const auto location = detail::StoreLocation::parse(options.init_method);
    return {detail::survey_at(location, token, options.timeout).complete(token, options.timeout)};
  }
  const auto is_wanted = [&](const detail::LocalWorker& worker) {
    return !options.process || worker.process == options.process ||
           detail::parent_of(worker.process) == options.process;
  };
  std::vector<JobStatus> jobs;
  for (auto& [id, survey] : detail::survey_this_host(is_wanted, options.timeout)) {
    jobs.push_back(std::move(survey).complete(token, options.timeout));
  }
  if (jobs.empty() && options.process) {
    throw PeerLostError("process " + std::to_string(*options.process) +
                        " is neither a worker of yours that has started, nor the launcher of one");
  }
  return jobs;
}

}  // namespace tensorcall
