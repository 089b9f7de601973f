#include "cpu/runtime/mapped_block.h"

#include <unistd.h>

#if defined(__GLIBC__) && defined(__LP64__)
#include <sys/mman.h>
#include <sys/uio.h>

#include <algorithm>

namespace gradops {
namespace {

// The start of such a mapping. malloc writes a header, and a second one just before the aligned
// address. Other data will not pass for both.
struct Headers {
  struct Header {
    Address offset, size_and_flags;
  };
  Header first, unused[2], second;

  // 0 if these are not headers.
  Address block_bytes() const {
    constexpr Address kFlags = 15, kIsMapped = 2, kOffset = 3 * sizeof(Header);
    const bool valid = first.offset == 0 && (first.size_and_flags & kFlags) == kIsMapped &&
                       second.offset == kOffset &&
                       second.size_and_flags == first.size_and_flags - kOffset;
    return valid ? first.size_and_flags & ~kFlags : 0;
  }
};

constexpr Address kPagesAtOnce = 512, kPagesToRead = 64;
// Counts the pages that are read, and the calls that ask which are in use.
constexpr int kMostSteps = 16384;

// Walks down through the pages that are in use. One with a header must be.
class PagesInUse {
 public:
  explicit PagesInUse(Address from) : base_((from & -page_) + page_) {}

  // 0 at the end of mapped memory, or after kMostSteps.
  Address next() {
    while (steps_ < kMostSteps) {
      while (left_ > 0) {
        if (in_use_[--left_] & 1) return ++steps_, base_ + left_ * page_;
      }
      ++steps_;
      // Linux refuses a range with a hole in it.
      while (mincore(reinterpret_cast<void*>(base_ - span_ * page_), span_ * page_, in_use_) != 0) {
        if (span_ == 1) return 0;
        span_ /= 2;
      }
      left_ = span_, base_ -= span_ * page_;
    }
    return 0;
  }

 private:
  const Address page_ = getpagesize();
  Address base_, span_ = kPagesAtOnce, left_ = 0;
  unsigned char in_use_[kPagesAtOnce];
  int steps_ = 0;
};

}  // namespace

Extent mapped_block_round(Extent buffer) {
  if (buffer.begin < reinterpret_cast<Address>(sbrk(0))) return {};  // The main heap.
  PagesInUse pages(buffer.begin);
  // An allocation that is one buffer has its headers on the first page.
  for (Address wanted = 1;; wanted = std::min(2 * wanted, kPagesToRead)) {
    iovec starts[kPagesToRead];
    Address count = 0;
    for (Address page; count < wanted && (page = pages.next());) {
      starts[count++] = {reinterpret_cast<void*>(page), sizeof(Headers)};
    }
    // Linux reads them for us, since another thread may unmap what lies below the allocation.
    Headers headers[kPagesToRead];
    const iovec into{headers, count * sizeof(Headers)};
    const ssize_t bytes = process_vm_readv(getpid(), &into, 1, starts, count, 0);
    const Address read = std::max<ssize_t>(bytes, 0) / sizeof(Headers);
    for (Address i = 0; i < read; ++i) {
      const auto begin = reinterpret_cast<Address>(starts[i].iov_base);
      const Extent block{begin, begin + headers[i].block_bytes()};
      if (block.end != begin) return block.holds(buffer) ? block : Extent{};
    }
    if (read < wanted) return {};
  }
}

}  // namespace gradops
#else
gradops::Extent gradops::mapped_block_round(Extent) { return {}; }
#endif
