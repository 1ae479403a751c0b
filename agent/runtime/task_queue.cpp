#include <algorithm>
#include <iterator>
#include <utility>

#include <tensorcall/agent/runtime/task_queue.h>

namespace tensorcall::detail {

namespace {

constexpr size_t kMostSpareEntries = 256;

}  // namespace

TaskQueue::Line& TaskQueue::line_of(TaskOrigin origin) {
  if (last_line_ == nullptr || last_line_->origin != origin) {
    constexpr int64_t kKinds = static_cast<int64_t>(TaskKind::Library) + 1;
    last_line_ = &lines_[origin.caller * kKinds + static_cast<int64_t>(origin.kind)];
    last_line_->origin = origin;
  }
  return *last_line_;
}

void TaskQueue::make_ready(Line& line) {
  // A caller with nothing under way is not to blame if the threads have run out.
  const TaskKind kind = line.origin.kind;
  line.tier =
      kind == TaskKind::Library ? 2 : (kind == TaskKind::Awaited || line.active == 0 ? 1 : 0);
  ready_.at(line.tier).push_back(&line);
}

void TaskQueue::push(TaskOrigin origin, Task task) {
  Line& line = line_of(origin);
  if (spare_.empty()) {
    spare_.emplace_back();
  }
  spare_.front() = std::move(task);
  line.tasks.splice(line.tasks.end(), spare_, spare_.begin());
  ++size_;
  if (line.tasks.size() == 1) {
    make_ready(line);
  }
}

bool TaskQueue::has_ready(size_t lowest_tier) const {
  return std::any_of(ready_.begin() + static_cast<ptrdiff_t>(lowest_tier), ready_.end(),
                     [](const auto& lines) { return !lines.empty(); });
}

std::optional<TaskQueue::Taken> TaskQueue::take(size_t lowest_tier) {
  while (has_ready(lowest_tier)) {
    last_tier_ = (last_tier_ + 1) % kTiers;
    std::deque<Line*>& lines = ready_.at(last_tier_);
    if (last_tier_ < lowest_tier || lines.empty()) {
      continue;
    }
    Line& line = *lines.front();
    lines.pop_front();
    if (line.origin.kind == TaskKind::Call && must_hold_(line.origin.caller)) {
      line.is_held = true;
      continue;
    }
    Taken taken{std::move(line.tasks.front()), &line};
    spare_.splice(spare_.begin(), line.tasks, line.tasks.begin());
    if (spare_.size() > kMostSpareEntries) {
      spare_.pop_back();
    }
    --size_;
    ++line.active;
    if (!line.tasks.empty()) {
      make_ready(line);
    }
    return taken;
  }
  return std::nullopt;
}

void TaskQueue::finish(Line& line) {
  if (--line.active == 0 && line.tier == 0 && !line.tasks.empty() && !line.is_held) {
    std::deque<Line*>& lines = ready_.front();
    lines.erase(std::prev(std::find(lines.rbegin(), lines.rend(), &line).base()));
    make_ready(line);
  }
}

void TaskQueue::release(Rank caller) {
  if (Line& line = line_of({caller, TaskKind::Call}); std::exchange(line.is_held, false)) {
    make_ready(line);
  }
}

std::vector<Task> TaskQueue::take_all() {
  std::vector<Task> tasks;
  for (auto& [key, line] : lines_) {
    std::ranges::move(line.tasks, std::back_inserter(tasks));
  }
  lines_.clear();
  last_line_ = nullptr;
  ready_ = {};
  size_ = 0;
  return tasks;
}

}  // namespace tensorcall::detail
