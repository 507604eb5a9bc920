#include "perf/checker.hpp"

#include <algorithm>
#include <cstring>

namespace railyard::perf {
namespace {

constexpr std::size_t word_size = sizeof(std::uint64_t);

/// An arithmetic progression with an odd step, so that no word repeats.
struct Filling {
  Filling(std::uint64_t number, std::size_t page)
      : step((2 * number + 1) * 0x9e37'79b9'7f4a'7c15),
        word(number + page * 0x1'0000'0001 * step) {}

  std::uint64_t step;
  std::uint64_t word;
};

}  // namespace

void fill_page(MutableBytes bytes, std::uint64_t number, std::size_t page) {
  Filling pattern(number, page);
  std::byte* to = bytes.data();
  std::size_t left = bytes.size();
  for (; left >= word_size; left -= word_size, to += word_size, pattern.word += pattern.step) {
    std::memcpy(to, &pattern.word, word_size);
  }
  if (left > 0) {
    std::memcpy(to, &pattern.word, left);
  }
}

bool page_matches(Bytes bytes, std::uint64_t number, std::size_t page) {
  Filling pattern(number, page);
  const std::byte* from = bytes.data();
  std::size_t left = bytes.size();
  std::uint64_t difference = 0;
  for (; left >= word_size; left -= word_size, from += word_size, pattern.word += pattern.step) {
    std::uint64_t word = 0;
    std::memcpy(&word, from, word_size);
    difference |= word ^ pattern.word;
  }
  return difference == 0 && (left == 0 || std::memcmp(from, &pattern.word, left) == 0);
}

Faults& Faults::operator+=(const Faults& other) {
  lost += other.lost;
  duplicated += other.duplicated;
  reordered += other.reordered;
  corrupt += other.corrupt;
  return *this;
}

void Checker::check_message(Bytes payload, std::size_t page_size, std::size_t pages) {
  bool intact = payload.size() == page_size * pages;
  const std::uint64_t number = intact ? number_in(payload.first(page_size)) : 0;
  for (std::size_t page = 0; intact && page < pages; ++page) {
    intact = page_matches(payload.subspan(page * page_size, page_size), number, page);
  }
  // The number in a damaged message proves nothing.
  record(intact ? number : next_, intact);
}

void Checker::record(std::uint64_t number, bool intact) {
  if (number == 0 || std::max(number, next_) - std::min(number, next_) >= window) {
    number = next_;
    intact = false;
  }
  faults_.corrupt += intact ? 0 : 1;
  if (number >= next_) {
    for (; next_ <= number; ++next_) {
      seen_.reset(next_ % window);
    }
  } else if (seen_.test(number % window)) {
    ++faults_.duplicated;
    return;
  } else if (ordered_) {
    ++faults_.reordered;
  }
  seen_.set(number % window);
  ++distinct_;
}

Faults Checker::faults(std::uint64_t sent) const {
  Faults faults = faults_;
  faults.lost = sent - std::min(sent, distinct_);
  faults.duplicated += distinct_ - std::min(sent, distinct_);
  return faults;
}

/// Of the numbers that end in the bytes present, the one nearest to the expected.
std::uint64_t Checker::number_in(Bytes first_page) const {
  if (first_page.empty()) {
    return next_;
  }
  const std::size_t present = std::min(first_page.size(), word_size);
  const std::size_t absent_bits = 8 * (word_size - present);
  std::uint64_t low = 0;
  std::memcpy(&low, first_page.data(), present);
  const std::int64_t ahead = static_cast<std::int64_t>((low - next_) << absent_bits) >> absent_bits;
  return next_ + static_cast<std::uint64_t>(ahead);
}

}  // namespace railyard::perf
