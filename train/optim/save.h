#pragma once

#include <exception>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include <tensorcall/train/checkpoint/checkpoint_file.h>
#include <tensorcall/train/optim/training_layout.h>

namespace tensorcall::detail {

/// The driver's side of saving a checkpoint. One thread may use it at a time.
class Save {
 public:
  enum class Style : uint8_t {
    /// The driver writes its own tensors at once, and so needs no memory for a copy of them.
    Blocking,
    Background
  };

  /// Captures the state, which no step may change meanwhile. `contents` is the layout's outline,
  /// with the progress filled in.
  Save(const TrainingLayout& layout, Checkpoint contents, std::filesystem::path path,
       const std::map<std::string, c10::IValue>& values, Style style);

  static void add_to(Registry& registry);

  /// Fetches the workers' snapshots into the file, and puts it in place.
  void finish();
  /// Does so as a call to this worker, and keeps an error as it is for `rethrow`.
  void finish_in_background();
  void rethrow() const;

 private:
  void begin_file(const TrainingLayout& layout, Checkpoint contents,
                  const std::map<std::string, c10::IValue>& values);

  std::filesystem::path path_;
  std::string driver_name_;
  /// One for each worker of the layout. Their tensors have the names that they have in the file.
  std::vector<TakenSnapshot> snapshots_;
  std::unique_ptr<CheckpointWriter> file_;
  std::exception_ptr error_;
};

}  // namespace tensorcall::detail
