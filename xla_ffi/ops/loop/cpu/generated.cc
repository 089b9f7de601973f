#include "ops/loop/cpu/generated.h"

#include <pthread.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>

#include "ops/loop/cpu/planner.h"
#include "ops/loop/targets.h"

namespace gradops {
namespace {

struct Entry {
  std::shared_ptr<const BodyFunction> function;
  Index last_found;
};

struct Table {
  std::mutex mutex;
  std::unordered_map<std::string, Entry> entries;
  Index clock = 0;
};

// Never destroyed: XLA's threads may still be in a handler when the process exits.
Table& table = *new Table;

// A child must not inherit a lock that another thread holds.
[[maybe_unused]] const int kForkSafe = pthread_atfork(
    [] { table.mutex.lock(); }, [] { table.mutex.unlock(); }, [] { table.mutex.unlock(); });

template <class T>
void append(std::string& key, List<T> items) {
  static_assert(std::has_unique_object_representations_v<T>);
  key.append(reinterpret_cast<const char*>(&items.size), sizeof items.size);
  if (items.size > 0) key.append(reinterpret_cast<const char*>(items.data), items.size * sizeof(T));
}

}  // namespace

std::string key_of(const Body& body, Build build) {
  std::string key(1, static_cast<char>(build));
  append(key, body.instructions), append(key, body.operands), append(key, body.results);
  return key;
}

std::pair<std::string, Trace> describe_loop(const Call& call, Build build) {
  const LoopCall checked = kFusedLoop.parse(call);
  const PlannedLoop loop(checked);
  return {key_of(loop.plan.body, build), trace_of(loop.plan.body)};
}

std::shared_ptr<const BodyFunction> find_function(const std::string& key) {
  const std::lock_guard lock(table.mutex);
  const auto found = table.entries.find(key);
  if (found == table.entries.end()) return nullptr;
  found->second.last_found = ++table.clock;
  return found->second.function;
}

void add_function(const std::string& key, BodyFunction function) {
  const std::lock_guard lock(table.mutex);
  table.entries.try_emplace(key, Entry{std::make_shared<BodyFunction>(function), ++table.clock});
}

std::vector<std::string> keep_functions(Index count) {
  const std::lock_guard lock(table.mutex);
  std::vector<std::string> dropped;
  while (std::ssize(table.entries) > count) {
    // Those that are running come last.
    const auto oldest = std::ranges::min_element(table.entries, {}, [](const auto& own) {
      return std::pair(own.second.function.use_count() > 1, own.second.last_found);
    });
    if (oldest->second.function.use_count() > 1) break;
    dropped.push_back(oldest->first);
    table.entries.erase(oldest);
  }
  return dropped;
}

}  // namespace gradops
