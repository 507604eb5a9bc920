#pragma once

// Everything that depends on the processor: pauses, prefetches and barriers.

#include <atomic>
#include <bit>
#include <cstddef>

namespace railyard {

static_assert(std::endian::native == std::endian::little, "wire structures are read in place");

inline constexpr std::size_t cache_line = 64;

inline void cpu_pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

/// Asks for a line in a state that can be written, ahead of the store.
inline void prefetch_for_write(const void* address) {
#if defined(__x86_64__)
  // The builtin gives a read prefetch unless the whole build targets a newer processor.
  asm volatile("prefetchw %0" : : "m"(*static_cast<const char*>(address)));
#else
  __builtin_prefetch(address, 1);
#endif
}

/// Copies a line to an aligned one without fetching that first. `full_barrier` orders it.
inline void stream_line(std::byte* to, const std::byte* from) {
#if defined(__x86_64__)
  using Piece [[gnu::vector_size(16)]] = long long;
  for (std::size_t offset = 0; offset < cache_line; offset += sizeof(Piece)) {
    Piece piece;
    __builtin_memcpy(&piece, from + offset, sizeof piece);
    asm volatile("movntdq %1, %0" : "=m"(*reinterpret_cast<Piece*>(to + offset)) : "x"(piece));
  }
#else
  __builtin_memcpy(to, from, cache_line);
#endif
}

/// Orders earlier loads before later loads and stores.
inline void read_barrier() {
#if defined(__x86_64__)
  asm volatile("" : : : "memory");
#else
  asm volatile("dmb ishld" : : : "memory");
#endif
}

/// Orders everything, non-temporal stores included.
inline void full_barrier() {
#if defined(__x86_64__)
  asm volatile("mfence" : : : "memory");
#else
  asm volatile("dmb ish" : : : "memory");
#endif
}

// Barriers against a device. On x86-64, cached memory is ordered for devices as it is for cores.

/// Orders earlier stores to memory before later ones.
inline void dma_write_barrier() {
#if defined(__x86_64__)
  asm volatile("" : : : "memory");
#else
  asm volatile("dmb oshst" : : : "memory");
#endif
}

/// Orders earlier loads from memory before later ones.
inline void dma_read_barrier() {
#if defined(__x86_64__)
  asm volatile("" : : : "memory");
#else
  asm volatile("dmb oshld" : : : "memory");
#endif
}

/// Orders earlier loads and stores before later stores.
inline void dma_release_barrier() {
#if defined(__x86_64__)
  asm volatile("" : : : "memory");
#else
  asm volatile("dmb osh" : : : "memory");
#endif
}

/// Orders earlier stores before later ones even in a write-combining mapping, and drains that.
inline void flush_device_writes() {
#if defined(__x86_64__)
  asm volatile("sfence" : : : "memory");
#else
  asm volatile("dsb st" : : : "memory");
#endif
}

/// Tells threads apart in one instruction.
inline const void* this_thread_tag() { return __builtin_thread_pointer(); }

// A sleeper stores "I sleep" and then looks for work; a waker stores work and then looks for a
// sleeper. Each needs a full barrier between its two steps. membarrier(2) lets the sleeper run
// both, so that the waker, who is on the fast path, pays nothing.

/// Whether this process can both run `sleeper_barrier` and be reached by another's. The first call
/// registers it.
bool has_membarrier();
/// Reaches every thread of every process for which `has_membarrier` was true.
void sleeper_barrier();
/// `sleeper_pays` is whether both sides have membarrier.
inline void waker_barrier(bool sleeper_pays) {
  if (sleeper_pays) [[likely]] {
    std::atomic_signal_fence(std::memory_order_seq_cst);
  } else {
    full_barrier();
  }
}

}  // namespace railyard
