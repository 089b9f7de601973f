#include "cpu/runtime/pages.h"

#include <sys/mman.h>

#include <cstdio>
#include <cstring>
#include <iterator>
#include <mutex>
#include <optional>

#include "cpu/runtime/mapped_block.h"

namespace gradops {

#ifdef MADV_HUGEPAGE
namespace {

// The size and alignment of the heaps that glibc gives to threads.
constexpr Address kThreadHeap = 64 << 20;

struct Search {
  Extent extent;
  Index execution = 0;
  bool found_block = false;
};

// The last few, as several programs may be running.
class Searches {
 public:
  std::optional<Search> find(Extent result, Index execution) {
    const std::lock_guard lock(mutex_);
    for (const Search& known : searches_) {
      if (known.execution == execution && known.extent.holds(result)) return known;
    }
    return {};
  }

  void add(const Search& search) {
    const std::lock_guard lock(mutex_);
    searches_[count_++ % std::size(searches_)] = search;
  }

 private:
  std::mutex mutex_;
  Search searches_[16];
  std::size_t count_ = 0;
};

Searches searches;

// Whether the huge page round this address starts with memory that is mapped but not yet in use.
bool is_untouched(Address address) {
  unsigned char resident = 1;
  return mincore(reinterpret_cast<void*>(address & -kHugePage), 1, &resident) == 0 &&
         !(resident & 1);
}

bool huge_pages_are_the_default() {
  char setting[64] = "";
  if (std::FILE* const file = std::fopen("/sys/kernel/mm/transparent_hugepage/enabled", "re")) {
    if (!std::fgets(setting, sizeof setting, file)) setting[0] = 0;
    std::fclose(file);
  }
  return std::strstr(setting, "[always]");
}

void advise(void* data, Index bytes, int advice) {
  const Index skipped = modulo(-reinterpret_cast<std::intptr_t>(data), kHugePage);
  const Index whole = (bytes - skipped) / kHugePage * kHugePage;
  if (whole > 0) madvise(static_cast<char*>(data) + skipped, whole, advice);
}

// Advises the result's block, if it has one.
Search search_round(Extent result, Index execution) {
  const Extent block = mapped_block_round(result);
  if (block.end == 0) {
    // The results near it would fare no better.
    const Extent heap{result.begin & -kThreadHeap, (result.end + kThreadHeap - 1) & -kThreadHeap};
    return {heap, execution, false};
  }
  prefer_huge_pages(reinterpret_cast<void*>(block.begin), block.end - block.begin);
  return {block, execution, true};
}

}  // namespace

void prefer_huge_pages(void* data, Index bytes) { advise(data, bytes, MADV_HUGEPAGE); }

void stop_preferring_huge_pages(void* data, Index bytes) {
  // Linux cannot forget advice, only forbid huge pages. That is the same unless all memory gets
  // them, and then ours has made no difference.
  static const bool is_default = huge_pages_are_the_default();
  if (!is_default) advise(data, bytes, MADV_NOHUGEPAGE);
}

void ResultPages::prepare(void* data, Index bytes) {
  if (bytes < kHugePage / 2) return;
  const auto begin = reinterpret_cast<Address>(data);
  const Extent result{begin, begin + bytes};
  std::optional<Search> search = searches.find(result, execution_);
  if ((search && search->found_block) || !is_untouched(result.end - 1)) return;
  if (!search) searches.add(search.emplace(search_round(result, execution_)));
  if (search->found_block) return;
  advised_.push_back({data, bytes});
  prefer_huge_pages(data, bytes);
}
#else
void prefer_huge_pages(void*, Index) {}
void stop_preferring_huge_pages(void*, Index) {}
void ResultPages::prepare(void*, Index) {}
#endif

ResultPages::~ResultPages() {
  for (const auto& [data, bytes] : advised_) stop_preferring_huge_pages(data, bytes);
}

}  // namespace gradops
