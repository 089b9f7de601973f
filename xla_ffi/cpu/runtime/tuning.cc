#include "cpu/runtime/tuning.h"

#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <fstream>

#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

namespace gradops {
namespace {

#if defined(GRADOPS_L2_BYTES)  // Lets tests try another machine's.
Index ask_for_l2_bytes() { return GRADOPS_L2_BYTES; }
#elif defined(__APPLE__)
// 0 if the system does not know it. A 32-bit answer fills the low half.
Index system_value(const char* name) {
  std::int64_t value = 0;
  std::size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 ? value : 0;
}

// A cluster of cores shares its L2. Level 0 is the performance cores, which do most of the work.
Index ask_for_l2_bytes() {
  const Index bytes =
      system_value("hw.perflevel0.l2cachesize") / max(system_value("hw.perflevel0.cpusperl2"), 1);
  return bytes > 0 ? max(bytes, kLeastL2Bytes) : kMiB;
}
#else
// The hardware threads of a core share its L2, and so do the small cores of a cluster.
Index count_sharing_l2() {
  std::ifstream list("/sys/devices/system/cpu/cpu0/cache/index2/shared_cpu_list");  // as "0-1,8"
  Index count = 0;
  for (Index first; list >> first; list.ignore()) {
    Index last = first;
    if (list.peek() == '-') list.ignore() >> last;
    count += last - first + 1;
  }
  return max(count, 1);
}

Index ask_for_l2_bytes() {
  Index bytes = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
  bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
  // Arm systems often do not say.
  return bytes > 0 ? clamp(bytes / count_sharing_l2(), kLeastL2Bytes, kMiB) : kMiB;
}
#endif

}  // namespace

Index l2_bytes() {
  static const Index bytes = ask_for_l2_bytes();
  return bytes;
}

}  // namespace gradops
