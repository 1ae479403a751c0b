#pragma once

// What a checkpoint holds, in any version of the format. docs/checkpoints.md lays the files down.
// Tensors are referred to by their names in the file, so that they can be moved one at a time.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <tensorcall/train/checkpoint/saved_value.h>

namespace tensorcall::detail {

/// A parameter or a buffer.
struct SavedWeight {
  /// Its name in its module, and that module's place in the list. Empty and -1 if it has none.
  std::string name = {};
  int64_t module = -1;
  int64_t group = 0;
  /// Tied weights on one worker have the same tensor.
  std::string tensor = {};
  /// The tensor of each entry that one of libtorch's optimizers keeps for it.
  std::map<std::string, std::string> state = {};
};

/// The state of a user's optimizer, for one parameter group on one owner.
struct SavedArchive {
  /// The places of those parameters in the list.
  std::vector<int64_t> covers;
  SavedValue value;
};

struct SavedGenerator {
  /// As in "cpu" or "cuda".
  std::string device_type;
  std::string tensor;
};

struct Checkpoint {
  /// The C++ name of its options.
  std::string optimizer;
  int64_t steps = 0;
  /// If `set_learning_rate` was called.
  std::optional<double> learning_rate = {};
  /// The C++ name of each module's type.
  std::vector<std::string> modules = {};
  std::vector<SavedWeight> parameters = {};
  std::vector<SavedWeight> buffers = {};
  std::vector<SavedArchive> archives = {};
  /// Each worker's, starting with the one that saved.
  std::vector<std::vector<SavedGenerator>> generators = {};
  std::map<std::string, SavedValue> values = {};
};

/// An open checkpoint. Each method throws a std::runtime_error that gives the cause, and leaves
/// naming the file to its caller. Any thread may use it.
class CheckpointReader {
 public:
  virtual ~CheckpointReader() = default;

  virtual const Checkpoint& contents() const = 0;
  virtual const TensorInfo& info(const std::string& tensor) const = 0;
  /// Returns a tensor in memory of its own, which matches its checksum.
  virtual at::Tensor read(const std::string& tensor) const = 0;
  /// Checks the tensors that have not been read.
  virtual void verify_rest() const = 0;
};

}  // namespace tensorcall::detail
