#pragma once

#include <tensorcall/base/error.h>

namespace tensorcall {

/// A checkpoint or a state dict cannot be written or read, or does not fit. No weight has changed.
class CheckpointError : public Error {
 public:
  using Error::Error;
};

}  // namespace tensorcall
