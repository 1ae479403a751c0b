#include <sys/uio.h>
#include <unistd.h>
#include <utility>

#include <tensorcall/base/error.h>
#include <tensorcall/base/hash.h>
#include <tensorcall/transport/bulk/direct_reads.h>
#include <tensorcall/transport/bulk/manifest.h>
#include <tensorcall/transport/bulk/memory_probe.h>
#include <tensorcall/transport/control_kind.h>

namespace tensorcall::detail {
namespace {

// Beside the tensors there is room for the flags of the calls that borrow them.
constexpr uint64_t kMostBytesOnLoan = (uint64_t{2} << 20U) + 32 * kIntactFlagBytes;
// One system call takes at most 1024 pieces.
constexpr size_t kMostBlobsInLoan = 1000;

struct Loan {
  int32_t process;
  Manifest manifest;
  /// Of each blob, and then of the seal.
  std::vector<uint64_t> addresses;
  uint64_t seal;
};

}  // namespace

void Lender::allow(Rank peer) {
  Account& account = accounts_[peer];
  const std::scoped_lock lock(account.mutex);
  if (account.seal == 0) {
    account.seal = stable_hash(random_nonce()) | 1U;
  }
}

std::optional<Message> Lender::lend(Rank to, Message& message) {
  Account& account = accounts_[to];
  const uint64_t bytes = message.total_bytes() - message.body.size();
  std::unique_lock lock(account.mutex);
  if (account.seal == 0 || message.body.size() > kMaxInlineTensorBytes ||
      message.blobs.size() > kMostBlobsInLoan || account.bytes + bytes > kMostBytesOnLoan) {
    return std::nullopt;
  }
  Loan loan{::getpid(), take_manifest(message), {}, account.seal};
  for (const Blob& blob : message.blobs) {
    loan.addresses.push_back(reinterpret_cast<uint64_t>(blob.data()));
  }
  loan.addresses.push_back(reinterpret_cast<uint64_t>(&account.seal));
  const uint64_t serial = ++account.serial;
  account.bytes += bytes;
  account.lent.emplace(serial, std::move(message));
  lock.unlock();
  return Message{make_header(ServiceId::Transport, ControlKind::Loan, serial), pack(loan)};
}

Message Lender::borrow(Bytes bytes) const {
  auto loan = unpack<Loan>(std::move(bytes));
  Message message =
      make_room(std::move(loan.manifest), *config_.buffers, config_.limits.max_message_bytes);
  std::vector<iovec> local;
  local.reserve(message.blobs.size());
  for (const Blob& blob : message.blobs) {
    local.push_back({blob.data(), blob.size});
  }
  if (local.size() + 1 != loan.addresses.size()) {
    Reader::fail("a loan does not fit its manifest");
  }
  std::vector<iovec> remote = local;
  size_t size = 0;
  for (size_t i = 0; i < remote.size(); ++i) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it is an address in another process.
    remote[i].iov_base = reinterpret_cast<void*>(loan.addresses[i]);
    size += remote[i].iov_len;
  }
  const ssize_t copied =
      ::process_vm_readv(loan.process, local.data(), local.size(), remote.data(), remote.size(), 0);
  const MemoryProbe seal{loan.process,
                         loan.addresses.back(),
                         {reinterpret_cast<const char*>(&loan.seal), sizeof loan.seal}};
  if (std::cmp_not_equal(copied, size) || loan.seal == 0 || !seal.succeeds()) {
    throw_sender_gone();
  }
  return message;
}

void Lender::on_returned(Rank from, uint64_t serial) {
  Account& account = accounts_[from];
  std::unique_lock lock(account.mutex);
  if (const auto loan = account.lent.extract(serial)) {
    account.bytes -= loan.mapped().total_bytes();
    lock.unlock();
  }
}

void Lender::drop(Rank peer) {
  Account& account = accounts_[peer];
  std::unique_lock lock(account.mutex);
  account.seal = 0;
  publish_wipe();
  const auto recalled = std::exchange(account.lent, {});
  lock.unlock();
}

void Lender::close() {
  accounts_.for_each([this](Rank peer, Account&) { drop(peer); });
}

}  // namespace tensorcall::detail
