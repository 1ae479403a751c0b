#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <optional>
#include <unordered_map>
#include <vector>

#include <tensorcall/agent/runtime/task.h>
#include <tensorcall/wire/message.h>

namespace tensorcall::detail {

/// What a task is for. The later its kind, the likelier it is that blocked threads wait for it.
enum class TaskKind : uint8_t {
  /// A new call, which must not start while its caller is behind in taking replies.
  Call,
  /// A method that has been given its turn.
  Method,
  /// A continuation, or a call on which a handler is blocked.
  Awaited,
  /// The library's own work, such as a fetch.
  Library
};

struct TaskOrigin {
  /// Whose call it serves, or -1.
  Rank caller = -1;
  TaskKind kind = TaskKind::Library;

  friend bool operator==(const TaskOrigin&, const TaskOrigin&) = default;
};

/// The tasks that wait for a thread. Each origin has a line of its own, and the lines are served in
/// rotation, so that one caller's backlog delays another's call by one task at most.
///
/// Threads that all wait for queued tasks would wait for ever. So each line has a tier, and the
/// pool keeps a reserve of threads for each of the higher ones.
///
/// One thread at a time may use it.
class TaskQueue {
 public:
  static constexpr size_t kTiers = 3;

  struct Line {
    TaskOrigin origin;
    std::list<Task> tasks = {};
    /// This counts the line's tasks that have been taken and are not finished.
    int active = 0;
    bool is_held = false;
    /// The line is listed under this tier while it is ready.
    size_t tier = 0;
  };
  struct Taken {
    Task task;
    Line* line;
  };

  /// `must_hold` is asked before a new call is taken. After a yes, that caller's new calls stay
  /// queued until `release`.
  explicit TaskQueue(std::function<bool(Rank)> must_hold) : must_hold_(std::move(must_hold)) {}

  void push(TaskOrigin origin, Task task);
  /// Returns whether `take` may find something.
  bool has_ready(size_t lowest_tier) const;
  std::optional<Taken> take(size_t lowest_tier);
  void finish(Line& line);
  void release(Rank caller);
  std::vector<Task> take_all();

  size_t size() const { return size_; }

 private:
  Line& line_of(TaskOrigin origin);
  void make_ready(Line& line);

  const std::function<bool(Rank)> must_hold_;
  std::unordered_map<int64_t, Line> lines_;
  /// Each tier lists its lines that have a task and are not held.
  std::array<std::deque<Line*>, kTiers> ready_;
  /// The line that was last looked up, which is usually the next too.
  Line* last_line_ = nullptr;
  /// Empty list nodes are kept here, so that a steady flow of tasks allocates none.
  std::list<Task> spare_;
  size_t last_tier_ = 0;
  size_t size_ = 0;
};

}  // namespace tensorcall::detail
