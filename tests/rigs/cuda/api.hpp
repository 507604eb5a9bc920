// The real header, which gives the functions their versioned names, and how a call is refused.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>

namespace cuda_stand_in {

/// Ends the call in progress.
struct Refusal {
  CUresult error;
};

inline void require(bool condition, CUresult error = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) {
    throw Refusal{error};
  }
}

/// For a fault in the test itself.
[[noreturn]] inline void die(const std::string& reason) {
  std::fprintf(stderr, "cuda stand-in: %s\n", reason.c_str());
  std::abort();
}

constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t unit) {
  return (value + unit - 1) / unit * unit;
}

}  // namespace cuda_stand_in
