#include "cpu/runtime/scratch.h"

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <new>

#include "cpu/runtime/pages.h"
#include "cpu/runtime/tuning.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace gradops {
namespace {

// Blocks that no call is using. Trivially destructible, as calls may outlive static destructors.
class IdleBlocks {
 public:
  Scratch::Block take() {
    const std::lock_guard lock(mutex_);
    if (count_ == 0) return {};
    bytes_ -= blocks_[--count_].bytes;
    return blocks_[count_];
  }

  bool keep(Scratch::Block block) {
    const std::lock_guard lock(mutex_);
    if (bytes_ + block.bytes > kIdleScratchBytes) return false;
    bytes_ += block.bytes;
    blocks_[count_++] = block;
    return true;
  }

 private:
  std::mutex mutex_;
  Scratch::Block blocks_[kIdleScratchBytes / kHugePage];
  Index count_ = 0, bytes_ = 0;
};

IdleBlocks idle_blocks;
std::atomic<Index> peak_bytes{0};

Scratch::Block allocate(Index bytes) {
  bytes = round_up(bytes, kHugePage);
  void* data = std::aligned_alloc(kHugePage, bytes);
  if (!data) throw std::bad_alloc();
  // Physically contiguous blocks also spread evenly over the sets of the L2 cache.
  prefer_huge_pages(data, bytes);
  return {static_cast<std::byte*>(data), bytes};
}

void release(Scratch::Block block) {
  stop_preferring_huge_pages(block.data, block.bytes);
  std::free(block.data);
}

}  // namespace

Region ScratchLayout::add(Index size) {
  const Region region{bytes};
  bytes += round_up(size, kCacheLine);
  return region;
}

Scratch::Scratch(Index shared_bytes, Index worker_bytes, Index workers)
    : shared_bytes_(round_up(shared_bytes, kCacheLine)),
      worker_bytes_(round_up(worker_bytes, kCacheLine)) {
  const Index bytes = shared_bytes_ + workers * worker_bytes_;
  if (bytes == 0) return;
  Index peak = peak_bytes.load();
  while (peak < bytes && !peak_bytes.compare_exchange_weak(peak, bytes)) {
  }
  block_ = idle_blocks.take();
  if (block_.bytes < bytes) {
    release(block_);
    block_ = allocate(bytes);
  }
#ifdef __SANITIZE_ADDRESS__
  // Turns reading stale scratch into a NaN, and leaving the part in use into a report.
  ASAN_UNPOISON_MEMORY_REGION(block_.data, bytes);
  std::memset(block_.data, 0xff, bytes);
  ASAN_POISON_MEMORY_REGION(block_.data + bytes, block_.bytes - bytes);
#endif
}

Scratch::~Scratch() {
  if (block_.data && !idle_blocks.keep(block_)) release(block_);
}

std::byte* Scratch::shared() const { return block_.data; }

std::byte* Scratch::of_worker(Index worker) const {
  return block_.data + shared_bytes_ + worker * worker_bytes_;
}

Index take_scratch_peak() { return peak_bytes.exchange(0); }

}  // namespace gradops
