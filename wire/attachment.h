#pragma once

#include <array>
#include <memory>

#include <tensorcall/wire/message.h>

namespace at {
class Tensor;
}

namespace tensorcall::detail {

/// A sender checks a message's size before attachments are added. They may add less than this for
/// each byte of its values, and a receiver refuses more.
inline constexpr uint64_t kAttachmentBytesPerByte = 32;

/// What a service adds to a message beside the user's values, such as the references among them.
///
/// It is kept apart from the values so that its service sees it even when they are never decoded,
/// as with an unknown function or a late reply.
class Attachment {
 public:
  virtual ~Attachment() = default;

  /// The reader calls this, in order, for each tensor that required gradients on the sender's
  /// device `source`. It returns whether the attachment has made the tensor part of a graph.
  virtual bool adopt_gradient(at::Tensor& /*tensor*/, c10::Device /*source*/) { return false; }
};

/// At most one attachment for each service. A subclass names its own in `kService`.
class Attachments {
 public:
  template <class A>
  A* find() const {
    return static_cast<A*>(std::get<kSlot<A>>(slots_).get());
  }

  template <class A>
  A& find_or_add() {
    auto& slot = std::get<kSlot<A>>(slots_);
    if (!slot) {
      slot = std::make_unique<A>();
    }
    return static_cast<A&>(*slot);
  }

  auto begin() const { return slots_.begin(); }
  auto end() const { return slots_.end(); }

 private:
  template <class A>
  static constexpr size_t kSlot = static_cast<size_t>(A::kService) - kFirstAttachingService;

  std::array<std::unique_ptr<Attachment>, kLastAttachingService - kFirstAttachingService + 1>
      slots_;
};

}  // namespace tensorcall::detail
