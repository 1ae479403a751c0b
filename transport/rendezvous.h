#pragma once

#include <optional>
#include <string>
#include <vector>

#include <tensorcall/transport/auth.h>
#include <tensorcall/transport/store.h>

namespace tensorcall::detail {

struct GroupConfig {
  std::string name;
  Rank rank = 0;
  int world_size = 1;
  StoreLocation store = {};
  Duration timeout = {};
  std::string token = {};
  bool allow_unauthenticated = false;
};

struct Member {
  std::string name;
  Rank rank = 0;
  int world_size = 0;
  std::string network_identity;
  std::string nonce;
};

/// The meeting of a fixed group at its store, used by one thread.
///
/// The store may hold keys of an earlier run. So rank 0 names a fresh job, the others sign up under
/// that name with a nonce each, and they believe only a roster that shows their nonce.
class Rendezvous {
 public:
  /// Returns once all ranks have joined and agree on the group.
  explicit Rendezvous(GroupConfig config);
  Rendezvous(const Rendezvous&) = delete;
  Rendezvous& operator=(const Rendezvous&) = delete;
  /// On the rank that serves the store, waits briefly until the others have left.
  ~Rendezvous();

  const GroupConfig& config() const { return config_; }
  const std::string& job() const { return job_; }
  /// By rank.
  const std::vector<Member>& members() const { return members_; }
  /// Where this worker should listen: on loopback, unless the group reaches beyond it.
  const std::string& local_address() const { return local_address_; }

  /// Every rank's value, by rank. All ranks must make the same calls.
  std::vector<Bytes> all_gather(const Bytes& mine);

 private:
  void join_as_leader(const Member& self);
  void join_as_follower(const Member& self);
  bool follow_current_job(const Member& self);
  void leave() noexcept;
  void check_members();
  void require_token() const;

  void append_record(const std::string& key, const Bytes& record);
  Bytes sign_record(const std::string& key, const Bytes& record) const;
  std::vector<Bytes> read_records(const std::string& key);
  /// Sleeps between two looks at the store. Returns false once the time is up.
  bool pause();
  [[noreturn]] void time_out(const std::string& reason) const;

  GroupConfig config_;
  Signer signer_;
  Deadline deadline_;
  Duration pause_ = {};
  c10::intrusive_ptr<c10d::Store> store_;
  std::string job_;
  std::vector<Member> members_;
  std::string local_address_;
  int rounds_ = 0;
  bool saw_other_token_ = false;
};

}  // namespace tensorcall::detail
