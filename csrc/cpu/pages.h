#pragma once

#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#endif

// A new tensor is often fresh memory, and faulting it in a page at a time can cost half as much as the update.
// Ask for huge pages where they fit, as NumPy does. This is only advice, so a refusal is ignored.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHuge = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start + kHuge - 1) & -kHuge, last = (start + bytes) & -kHuge;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}
