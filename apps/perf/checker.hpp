#pragma once

// What `--verify` writes and checks. Payloads are numbered from 1.

#include <bitset>
#include <cstdint>

#include <railyard/types.hpp>

namespace railyard::perf {

/// Page 0 begins with as much of the number as fits. Every other word depends on the number, the
/// page and the position.
void fill_page(MutableBytes bytes, std::uint64_t number, std::size_t page);
bool page_matches(Bytes bytes, std::uint64_t number, std::size_t page);

struct Faults {
  std::uint64_t lost = 0;
  std::uint64_t duplicated = 0;
  std::uint64_t reordered = 0;
  std::uint64_t corrupt = 0;

  Faults& operator+=(const Faults& other);
  bool operator==(const Faults&) const = default;
};

/// Judges one stream of payloads, in constant memory.
class Checker {
 public:
  /// Puts and gets promise no order, so for them it is no fault.
  explicit Checker(bool ordered) : ordered_(ordered) {}

  /// A message, which should hold `pages` pages of `page_size` and carries its own number.
  void check_message(Bytes payload, std::size_t page_size, std::size_t pages);
  /// A payload whose number and contents the caller has established.
  void record(std::uint64_t number, bool intact);

  /// The verdict, once `sent` payloads should have arrived.
  [[nodiscard]] Faults faults(std::uint64_t sent) const;

 private:
  /// A number further than this from the expected one is not believed.
  static constexpr std::uint64_t window = 1U << 16U;

  [[nodiscard]] std::uint64_t number_in(Bytes first_page) const;

  bool ordered_;
  std::uint64_t next_ = 1;
  std::uint64_t distinct_ = 0;
  std::bitset<window> seen_;  ///< the numbers below `next_`, modulo the window
  Faults faults_;
};

}  // namespace railyard::perf
