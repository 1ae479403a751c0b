#include <algorithm>
#include <list>
#include <system_error>

#include <tensorcall/base/datagram.h>
#include <tensorcall/base/error.h>
#include <tensorcall/monitor/inquiry.h>
#include <tensorcall/transport/connection/tls.h>

namespace tensorcall::detail {
namespace {

// Each takes a descriptor.
constexpr size_t kMostConversations = 512;
constexpr uint64_t kLargestReport = uint64_t{64} << 20U;
constexpr std::chrono::milliseconds kResendInterval{200};

/// An inquiry while it is being made.
class Conversation {
 public:
  Conversation(Inquiry& inquiry, const std::string& token, Duration timeout)
      : inquiry_(inquiry),
        is_local_(std::holds_alternative<LocalWorker>(inquiry.place)),
        has_token_(!token.empty()),
        signer_(is_local_ ? "" : token),
        timeout_(timeout),
        deadline_(deadline_after(timeout)) {
    guard([&] {
      socket_ = is_local_ ? connect_local_socket(std::get<LocalWorker>(inquiry.place).socket_name)
                          : connect_datagram_socket(std::get<Endpoint>(inquiry.place));
      start_over();
    });
  }

  bool over() const { return over_; }
  const Descriptor& socket() const { return socket_; }
  Deadline next_step() const { return std::min(resend_at_, deadline_); }

  void step() {
    guard([&] {
      if (const auto datagram = receive_datagram(socket_, kStatusDatagramBytes)) {
        hear(*datagram);
      }
      if (const auto now = Clock::now(); !over_ && now >= deadline_) {
        end(Inquiry::Outcome::Silent, "does not answer within " + to_text(timeout_));
      } else if (!over_ && now >= resend_at_) {
        ask();
      }
    });
  }

 private:
  template <class Action>
  void guard(Action action) {
    try {
      if (!over_) {
        action();
      }
    } catch (const std::system_error& error) {
      if (error.code() == std::errc::connection_refused) {
        end(Inquiry::Outcome::Absent, "is not there");
      } else {
        end(Inquiry::Outcome::Failed, "cannot be asked: " + error.code().message());
      }
    } catch (const UsageError& error) {
      end(Inquiry::Outcome::Failed, std::string("cannot be asked: ") + error.what());
    } catch (const ProtocolError& error) {
      end(Inquiry::Outcome::Failed, std::string("cannot be understood: ") + error.what());
    }
  }

  void start_over() {
    nonce_ = random_nonce();
    report_.clear();
    client_hello_.clear();
    if (std::string_view nothing; !is_local_) {
      tls_.emplace(signer_, Tls::Role::Client).shake_hands(nothing, client_hello_);
    }
    ask();
  }

  void ask() {
    ++questions_;
    resend_at_ = Clock::now() + kResendInterval;
    send_datagram(socket_,
                  make_status_envelope(StatusDirection::Question,
                                       pack(StatusQuestion{nonce_, report_.size(), client_hello_}),
                                       is_local_ ? nullptr : &signer_));
  }

  void hear(const Datagram& datagram) {
    if (is_local_ && !datagram.is_from_this_user) {
      return end(Inquiry::Outcome::Absent, "belongs to another user");
    }
    const StatusEnvelope envelope = open_status_envelope(datagram.bytes, StatusDirection::Answer);
    if (envelope.version != kStatusVersion) {
      return end(Inquiry::Outcome::Refused, "runs another version of tensorcall");
    }
    const auto answer = unpack<StatusAnswer>(envelope.content);
    if (answer.verdict == StatusVerdict::OtherToken) {
      // A job with no token has either opted out of one, or has its user's.
      if (!has_token_ && !std::exchange(has_tried_users_token_, true)) {
        signer_ = Signer(user_token());
        refusals_to_come_ = questions_ - 1;
        return start_over();
      }
      if (refusals_to_come_-- > 0) {
        return;
      }
      return end(Inquiry::Outcome::Refused,
                 has_token_ ? "has another token"
                            : "has a token: set TENSORCALL_TOKEN or TENSORCALL_TOKEN_FILE");
    }
    if (!is_local_ && !envelope.is_signed_by(signer_)) {
      return end(Inquiry::Outcome::Refused, "answers without the token");
    }
    if (answer.nonce == nonce_ && answer.offset == report_.size()) {
      answer.verdict == StatusVerdict::Page ? add_page(answer) : start_over();
    }
  }

  void add_page(const StatusAnswer& answer) {
    if (answer.total > kLargestReport || answer.page.empty()) {
      Reader::fail("its report would never end");
    }
    report_ += answer.page;
    if (report_.size() > furthest_) {  // A long report from far away takes many round trips.
      furthest_ = report_.size();
      deadline_ = deadline_after(timeout_);
    }
    if (report_.size() < answer.total) {
      return ask();
    }
    inquiry_.report = unpack<StatusReport>(tls_ ? decrypted_report() : std::move(report_));
    end(Inquiry::Outcome::Answered, {});
  }

  Bytes decrypted_report() {
    std::string_view input = report_;
    Bytes report(input.size(), '\0');
    if (Bytes unsent; !tls_->shake_hands(input, unsent)) {
      Reader::fail("it is cut short");
    }
    report.resize(tls_->decrypt(input, report));
    return report;
  }

  void end(Inquiry::Outcome outcome, std::string reason) {
    inquiry_.outcome = outcome;
    inquiry_.reason = std::move(reason);
    over_ = true;
  }

  Inquiry& inquiry_;
  const bool is_local_;
  const bool has_token_;
  Signer signer_;
  bool has_tried_users_token_ = false;
  /// The questions that were repeated under the first token may each be refused.
  int questions_ = 0;
  int refusals_to_come_ = 0;
  std::optional<Tls> tls_;
  Bytes client_hello_;
  const Duration timeout_;
  Deadline deadline_;
  Descriptor socket_;
  std::string nonce_;
  Bytes report_;
  size_t furthest_ = 0;
  Deadline resend_at_;
  bool over_ = false;
};

}  // namespace

void make_inquiries(std::vector<Inquiry>& inquiries, const std::string& token, Duration timeout) {
  std::list<Conversation> open;
  for (auto next = inquiries.begin(); next != inquiries.end() || !open.empty();) {
    while (next != inquiries.end() && open.size() < kMostConversations) {
      open.emplace_back(*next++, token, timeout);
    }
    std::vector<const Descriptor*> sockets;
    Deadline first = kNoDeadline;
    for (const Conversation& conversation : open) {
      sockets.push_back(&conversation.socket());
      first = std::min(first, conversation.over() ? Clock::now() : conversation.next_step());
    }
    wait_for_input(sockets, first);
    std::ranges::for_each(open, &Conversation::step);
    open.remove_if([](const Conversation& conversation) { return conversation.over(); });
  }
}

}  // namespace tensorcall::detail
