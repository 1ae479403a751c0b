#pragma once

#include <cstddef>
#include <type_traits>
#include <vector>

#include <ATen/core/Tensor.h>

#include <tensorcall/wire/attachment.h>
#include <tensorcall/wire/codec.h>
#include <tensorcall/wire/device_map.h>
#include <tensorcall/wire/limits.h>
#include <tensorcall/wire/message.h>

namespace tensorcall {

/// Builds a message. A codec writes its fields with `write`.
class Writer {
 public:
  explicit Writer(const Limits& limits = {});
  Writer(Writer&&) noexcept;
  Writer& operator=(Writer&&) noexcept;
  ~Writer();

  template <class T>
  void write(const T& value) {
    static_assert(Sendable<T>, "tensorcall: this type, or one inside it, has no rpc::Codec");
    if constexpr (std::is_arithmetic_v<T>) {
      Codec<T>::encode(*this, value);
    } else if constexpr (Sendable<T>) {
      if (++depth_ > limits_.max_depth) {
        fail_too_deep();
      }
      Codec<T>::encode(*this, value);
      --depth_;
    }
  }

  /// Appends raw bytes, with no length.
  void write_bytes(const void* data, size_t size) {
    message_.body.append(static_cast<const char*>(data), size);
  }

  /// Appends a count in as few bytes as it needs.
  void write_size(uint64_t size);

  // The rest is for the library's own codecs and services.

  void write_blob(detail::Blob blob);
  /// Copies the blobs from this index on whose tensors may not keep their memory alive.
  void copy_viewed_memory(size_t first_blob);
  void count_tensor(const at::Tensor& tensor);
  /// The tensors written so far that require gradients.
  const std::vector<at::Tensor>& gradient_tensors() const { return gradient_tensors_; }
  detail::Attachments& attachments() { return attachments_; }
  /// Says where the tensors that follow go. The map must outlive the writing.
  void set_device_map(const DeviceMap& map) { device_map_ = map; }
  c10::ArrayRef<DevicePair> device_map() const { return device_map_; }
  /// From here on, a tensor whose device the map lacks goes to the CPU, and is no error.
  void send_unmapped_to_cpu() { sends_unmapped_to_cpu_ = true; }
  /// The receiver's device for a tensor on this one. Throws a UsageError if there is none.
  c10::Device target_for(c10::Device source) const;
  /// Makes this a search of a value: tensors are not written, and add their device storages here.
  void only_collect(std::vector<c10::Storage>& storages) { collected_ = &storages; }
  std::vector<c10::Storage>* collected() const { return collected_; }
  /// Throws if the message is over the limit.
  void check_size() const;
  detail::Message& message() { return message_; }
  /// Ends the writing, and lets go of all that is not in the message.
  detail::Message take() &&;

 private:
  [[noreturn]] void fail_too_deep() const;

  Limits limits_;
  detail::Message message_;
  detail::Attachments attachments_;
  std::vector<at::Tensor> gradient_tensors_;
  c10::ArrayRef<DevicePair> device_map_;
  std::vector<c10::Storage>* collected_ = nullptr;
  bool sends_unmapped_to_cpu_ = false;
  size_t tensors_ = 0;
  int depth_ = 0;
};

}  // namespace tensorcall
