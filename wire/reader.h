#pragma once

#include <cstddef>
#include <cstring>
#include <optional>
#include <string_view>
#include <type_traits>
#include <vector>

#include <ATen/core/Tensor.h>

#include <tensorcall/wire/attachment.h>
#include <tensorcall/wire/codec.h>
#include <tensorcall/wire/devices.h>
#include <tensorcall/wire/limits.h>
#include <tensorcall/wire/message.h>

namespace tensorcall {

/// Takes a message apart. A codec reads its fields with `read`, in the order it wrote them.
/// Nothing in a message is trusted: what is cut short or inconsistent is a ProtocolError.
class Reader {
 public:
  explicit Reader(detail::Message message, const Limits& limits = {});
  Reader(Reader&&) noexcept;
  Reader& operator=(Reader&&) noexcept;
  ~Reader();

  template <class T>
  T read() {
    static_assert(detail::check_sendable<std::remove_cv_t<T>>(),
                  "tensorcall: this type, or one inside it, has no rpc::Codec");
    if constexpr (std::is_arithmetic_v<T>) {
      return Codec<std::remove_cv_t<T>>::decode(*this);
    } else if constexpr (Sendable<T>) {
      const Level level(*this);
      return Codec<std::remove_cv_t<T>>::decode(*this);
    }
  }

  /// Reads what `Writer::write_bytes` wrote.
  void read_bytes(void* data, size_t size) {
    if (size != 0) {
      std::memcpy(data, view(size).data(), size);
    }
  }

  /// Reads what `Writer::write_size` wrote.
  uint64_t read_size();

  /// Reads the size of a sequence whose items take at least `item_bytes` each, and checks that the
  /// message is long enough to hold them.
  size_t read_count(size_t item_bytes = 1);

  /// Refuses the message.
  [[noreturn]] static void fail(const std::string& reason);

  // The rest is for the library's own codecs and services.

  /// Consumes the next bytes. The view is valid until the reader is moved or destroyed.
  std::string_view view(size_t size) {
    if (size > remaining()) {
      fail_unless_refused("it is cut short");
    }
    position_ += size;
    return {message_.body.data() + position_ - size, size};
  }
  size_t remaining() const { return end_ - position_; }
  detail::Blob read_blob();
  /// Removes the last blob, which belongs to no value. The result is empty if none is left.
  detail::Blob take_last_blob();
  /// This mirrors `Writer::only_collect`: tensors are not read from the message, and are these.
  void supply(std::vector<at::Tensor> tensors);
  bool is_supplied() const { return supplied_.has_value(); }
  at::Tensor take_supplied();
  void count_tensor();
  /// Checks that all was read.
  void finish();
  bool finished() const { return finished_; }
  const detail::Header& header() const { return message_.header; }
  std::string_view trailer() const { return std::string_view(message_.body).substr(end_); }
  detail::Attachments& attachments() { return attachments_; }

  /// If the message is a call, this is the map by which its caller has placed the tensors.
  DeviceMap& device_map() { return device_map_; }
  const DeviceMap& device_map() const { return device_map_; }
  /// Moves the tensors that would arrive on the CPU to the device, unless the map leads there.
  void bring_to(c10::Device device);
  /// Returns the device that `bring_to` has chosen, or else the CPU.
  c10::Device host_target() const { return host_target_; }
  /// Makes this thread's current streams wait for the sender's work, once.
  void await_devices();
  void note_device_tensor(const at::Tensor& tensor);
  /// Returns a fence after the sender's work and all reading, for other streams to wait on.
  detail::Fence fence_after_reading();

 private:
  class Level {
   public:
    explicit Level(Reader& reader) : reader_(reader) {
      if (reader.depth_ >= reader.limits_.max_depth) {
        fail("it is nested deeper than limits.max_depth");
      }
      ++reader.depth_;
    }
    Level(const Level&) = delete;
    Level& operator=(const Level&) = delete;
    ~Level() { --reader_.depth_; }

   private:
    Reader& reader_;
  };

  /// Throws the cause of a refusal, if the transport has refused the message.
  void check_not_refused() const;
  /// What is missing from a message that was refused is not its sender's fault.
  [[noreturn]] void fail_unless_refused(const char* reason) const;

  Limits limits_;
  detail::Message message_;
  detail::Attachments attachments_;
  DeviceMap device_map_;
  std::vector<c10::Storage> device_storages_;
  std::optional<std::vector<at::Tensor>> supplied_;
  c10::Device host_target_ = c10::kCPU;
  bool awaited_devices_ = false;
  size_t position_ = 0;
  size_t end_ = 0;
  size_t next_blob_ = 0;
  size_t tensors_ = 0;
  int depth_ = 0;
  bool finished_ = false;
};

}  // namespace tensorcall
