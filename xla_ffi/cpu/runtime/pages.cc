#include "cpu/runtime/pages.h"

#include <sys/mman.h>

#include <cinttypes>
#include <cstdio>
#include <iterator>
#include <mutex>

namespace gradops {

#ifdef MADV_HUGEPAGE
namespace {

using Address = std::uintptr_t;

struct Mapping {
  Address begin = 0, end = 0;
  Index execution = 0;
};

// The last few that were advised, as several programs may be running.
class AdvisedMappings {
 public:
  bool has(Address address, Index execution) {
    const std::lock_guard lock(mutex_);
    for (const Mapping& known : mappings_) {
      if (known.execution == execution && known.begin <= address && address < known.end)
        return true;
    }
    return false;
  }

  void add(const Mapping& mapping) {
    const std::lock_guard lock(mutex_);
    mappings_[count_++ % std::size(mappings_)] = mapping;
  }

 private:
  std::mutex mutex_;
  Mapping mappings_[16];
  std::size_t count_ = 0;
};

AdvisedMappings advised;

// Whether the huge page round this address starts with memory that is mapped but not yet in use.
bool is_untouched(Address address) {
  unsigned char resident = 1;
  return mincore(reinterpret_cast<void*>(address & -kHugePage), 1, &resident) == 0 &&
         !(resident & 1);
}

// Empty unless it is anonymous memory, and neither malloc's heap nor the main stack.
Mapping mapping_round(Address address) {
  std::FILE* const maps = std::fopen("/proc/self/maps", "re");
  if (!maps) return {};
  Mapping found;
  for (char line[4352]; std::fgets(line, sizeof line, maps);) {
    char* rest = line;
    const Address begin = std::strtoumax(rest, &rest, 16),
                  end = std::strtoumax(rest + 1, &rest, 16);
    if (address >= end) continue;
    char name[2];
    if (address >= begin && std::sscanf(rest, "%*s %*s %*s %*s %1s", name) != 1)
      found = {begin, end};
    break;
  }
  std::fclose(maps);
  return found;
}

}  // namespace

void prefer_huge_pages(void* data, Index bytes) {
  const Index skipped = modulo(-reinterpret_cast<std::intptr_t>(data), kHugePage);
  const Index whole = (bytes - skipped) / kHugePage * kHugePage;
  if (whole > 0) madvise(static_cast<char*>(data) + skipped, whole, MADV_HUGEPAGE);
}

void prepare_result_pages(void* data, Index bytes, Index execution) {
  if (bytes < kHugePage / 2) return;
  const auto begin = reinterpret_cast<Address>(data), end = begin + bytes;
  if (advised.has(begin, execution) || !is_untouched(end - 1)) return;
  // Finding the mapping takes about as long as 200 faults, so a result with no more memory round it
  // is advised alone.
  if (!is_untouched(begin - kHugePage) && !is_untouched(end + 2 * kHugePage)) {
    return prefer_huge_pages(data, bytes);
  }
  Mapping mapping = mapping_round(begin);
  if (mapping.end == 0) return prefer_huge_pages(data, bytes);
  madvise(reinterpret_cast<void*>(mapping.begin), mapping.end - mapping.begin, MADV_HUGEPAGE);
  mapping.execution = execution;
  advised.add(mapping);
}
#else
void prefer_huge_pages(void*, Index) {}
void prepare_result_pages(void*, Index, Index) {}
#endif

}  // namespace gradops
