// Keeps what has been worked out for a layer. To plan takes as long as a small layer takes on many
// cores, which all wait meanwhile; and a chain needs the same plan for each of its bands.
#pragma once

#include <mutex>
#include <string_view>
#include <unordered_map>

#include "ops/conv/cpu/planning.h"

namespace gradops {

// All that a plan may depend on.
struct LayerKey {
  LayerKey(const Layer& layer, Index variant) {
    const auto& [geometry, pass, machine] = layer;
    Index* next = numbers.data();
    const auto add = [&](auto... values) { ((*next++ = static_cast<Index>(values)), ...); };
    for (const auto& [input, output, window, stride, dilation, low, high, mode] :
         geometry.window.axes) {
      add(input, output, window, stride, dilation, low, high, mode);
    }
    const auto& [window, problems, weight_problems, groups, inputs, outputs, flags, mirrored] =
        geometry;
    const auto& [channels_first, filters_first, winograd] = flags;
    add(problems, weight_problems, groups, inputs, outputs, mirrored);
    add(channels_first, filters_first, winograd, pass, variant);
    add(reinterpret_cast<Index>(&machine.isa), machine.element, machine.threads,
        machine.work_per_thread, machine.are_awake);
  }
  bool operator==(const LayerKey&) const = default;

  struct Hash {
    std::size_t operator()(const LayerKey& key) const {
      return std::hash<std::string_view>()({reinterpret_cast<const char*>(&key), sizeof key});
    }
  };
  std::array<Index, 8 * kAxes + 16> numbers;
};

// make(), which must depend on nothing but the layer and `variant`. Each caller has its own table.
template <class Make>
auto remembered(const Layer& layer, Index variant, Make make) {
  // A plan has lists of its taps, so these two bound the memory.
  constexpr Index kMostLayers = 1024, kMostTaps = 256;
  if (layer.geometry.window.taps() > kMostTaps) return make();
  struct Table {
    std::mutex mutex;
    std::unordered_map<LayerKey, decltype(make()), LayerKey::Hash> entries;
  };
  static Table& table = *new Table;  // Never destroyed: a call may run as the process exits.
  const LayerKey key(layer, variant);
  std::unique_lock lock(table.mutex);
  if (const auto found = table.entries.find(key); found != table.entries.end()) {
    return found->second;
  }
  lock.unlock();
  auto made = make();
  lock.lock();
  if (std::ssize(table.entries) >= kMostLayers) table.entries.clear();
  table.entries.emplace(key, made);
  return made;
}

}  // namespace gradops
