#pragma once

#include <cstddef>
#include <functional>
#include <type_traits>
#include <vector>

#include <ATen/core/Tensor.h>

#include <tensorcall/wire/attachment.h>
#include <tensorcall/wire/codec.h>
#include <tensorcall/wire/devices.h>
#include <tensorcall/wire/limits.h>
#include <tensorcall/wire/message.h>

namespace tensorcall {
namespace detail {

/// Says which large tensors the caller lends: it promises to leave them alone, so none is copied.
enum class Lending : uint8_t {
  Nothing,
  /// A tensor is lent if it keeps its memory alive, which one from `from_blob` does not.
  OwnedMemory,
  AnyMemory,
  /// Nothing is lent, whatever is asked for later, since the receiver would get the memory itself.
  Never
};

}  // namespace detail

/// Builds a message. A codec writes its fields with `write`.
class Writer {
 public:
  explicit Writer(const Limits& limits = {});
  Writer(Writer&&) noexcept;
  Writer& operator=(Writer&&) noexcept;
  ~Writer();

  template <class T>
  void write(const T& value) {
    static_assert(detail::check_sendable<T>(),
                  "tensorcall: this type, or one inside it, has no rpc::Codec");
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

  /// Sets the lending of the tensors that follow, and returns the earlier setting.
  detail::Lending set_lending(detail::Lending lending) {
    return lending_ == detail::Lending::Never ? lending_ : std::exchange(lending_, lending);
  }
  using Allocator = std::function<detail::Blob(size_t)>;
  /// Says where the copies of large tensors go, in place of libtorch's allocator. It must outlive
  /// the writing.
  void set_allocator(const Allocator& allocate) { allocate_ = &allocate; }
  /// Memory that is neither lent nor kept alive by its tensor is copied at once.
  void write_blob(detail::Blob blob);
  void count_tensor(const at::Tensor& tensor);
  /// The tensors written so far, with gradients on, that require them.
  const std::vector<at::Tensor>& gradient_tensors() const { return gradient_tensors_; }
  detail::Attachments& attachments() { return attachments_; }
  /// Says where the tensors that follow go. The map must outlive the writing.
  void set_device_map(const DeviceMap& map) { device_map_ = map; }
  c10::ArrayRef<DevicePair> device_map() const { return device_map_; }
  /// From here on, a tensor whose device the map lacks goes to the CPU, and is no error.
  void send_unmapped_to_cpu() { sends_unmapped_to_cpu_ = true; }
  /// Returns the receiver's device for a tensor on `source`, or throws a UsageError if it has none.
  c10::Device target_for(c10::Device source) const;
  using Collector = std::function<void(const at::Tensor&)>;
  /// Makes the writer search a value: its tensors are not written, and are given to `collect`,
  /// which must outlive the writing.
  void only_collect(const Collector& collect) { collector_ = &collect; }
  const Collector* collector() const { return collector_; }

  /// Adds all that `other` has written but its attachments, and shares its blobs.
  void append(const Writer& other);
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
  const Collector* collector_ = nullptr;
  const Allocator* allocate_ = nullptr;
  detail::Lending lending_ = detail::Lending::Nothing;
  bool sends_unmapped_to_cpu_ = false;
  size_t tensors_ = 0;
  int depth_ = 0;
};

}  // namespace tensorcall
