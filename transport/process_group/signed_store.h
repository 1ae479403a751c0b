#pragma once

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <tensorcall/base/auth.h>
#include <tensorcall/base/error.h>

namespace tensorcall::detail {

/// Signs what Gloo or NCCL puts into a store, so that whoever else can write there cannot send a
/// rank to an address of their own.
class SignedStore final : public c10d::PrefixStore {
 public:
  SignedStore(std::string prefix, c10::intrusive_ptr<c10d::Store> store, Signer signer)
      : PrefixStore(std::move(prefix), std::move(store)), signer_(std::move(signer)) {}

  void set(const std::string& key, const std::vector<uint8_t>& value) override {
    const std::string text(value.begin(), value.end());
    const std::string record = signer_.sign(statement(key, text)) + text;
    PrefixStore::set(key, std::vector<uint8_t>(record.begin(), record.end()));
  }

  std::vector<uint8_t> get(const std::string& key) override {
    const std::vector<uint8_t> bytes = PrefixStore::get(key);
    const std::string record(bytes.begin(), bytes.end());
    const std::string text = record.substr(std::min(record.size(), Signer::kSignatureBytes));
    if (!signer_.verify(statement(key, text), record.substr(0, Signer::kSignatureBytes))) {
      throw ProtocolError("a backend's record in the store was not signed with the job's token");
    }
    return {text.begin(), text.end()};
  }

  /// Without the extended operations, Gloo only sets, gets and waits.
  bool hasExtendedApi() const override { return false; }

  c10::intrusive_ptr<c10d::Store> clone() override {
    return c10::make_intrusive<SignedStore>(prefix_, store_->clone(), signer_);
  }

 private:
  std::string statement(const std::string& key, const std::string& value) const {
    return prefix_ + '/' + key + '\0' + value;
  }

  const Signer signer_;
};

}  // namespace tensorcall::detail
