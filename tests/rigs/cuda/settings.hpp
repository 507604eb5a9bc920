// The machine that the stand-in plays, and the failures that a test has asked for.
#pragma once

#include <map>
#include <random>
#include <string_view>
#include <vector>

#include "api.hpp"

namespace cuda_stand_in {

inline constexpr int max_gpus = 16;

struct Settings {
  static constexpr std::uint64_t unlimited = ~std::uint64_t{0};

  struct Failure {
    std::uint64_t after;
    std::uint64_t count;
    int error;
  };

  /// Reads the variables CUDA_STAND_IN_*.
  Settings();

  void set(std::string_view name, std::string_view value);
  /// Counts one occurrence, and returns the error that it is to have, or 0.
  int failure_of(std::string_view name);
  [[nodiscard]] std::string pci_address(int device) const;

  int gpus = 2;
  std::vector<std::string> pci;
  bool dma_buf = true;
  bool peermem = true;
  bool ipc = true;
  bool ordered = false;
  bool c2c = false;
  bool acs = false;
  bool capturing = false;
  std::uint64_t bar1 = unlimited;
  std::minstd_rand chance;
  std::map<std::string, Failure, std::less<>> failures;
};

}  // namespace cuda_stand_in
