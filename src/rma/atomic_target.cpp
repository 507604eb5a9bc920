#include "rma/atomic_target.hpp"

#include <atomic>

namespace railyard {
namespace {

template <class Word>
Result<std::uint64_t> change_word(MutableBytes bytes, const wire::Atomic& atomic) {
  static_assert(std::atomic_ref<Word>::is_always_lock_free);
  if (bytes.size() != sizeof(Word) ||
      reinterpret_cast<std::uintptr_t>(bytes.data()) % sizeof(Word) != 0) {
    return Error(Errc::invalid_argument);
  }
  const std::atomic_ref word(*reinterpret_cast<Word*>(bytes.data()));
  const auto operand = static_cast<Word>(atomic.operand);
  switch (atomic.op) {
    case AtomicOp::add:
      return std::uint64_t{word.fetch_add(operand)};
    case AtomicOp::swap:
      return std::uint64_t{word.exchange(operand)};
    case AtomicOp::compare_swap: {
      auto found = static_cast<Word>(atomic.expected);
      word.compare_exchange_strong(found, operand);
      return std::uint64_t{found};
    }
    case AtomicOp::bit_and:
      return std::uint64_t{word.fetch_and(operand)};
    case AtomicOp::bit_or:
      return std::uint64_t{word.fetch_or(operand)};
    case AtomicOp::bit_xor:
      return std::uint64_t{word.fetch_xor(operand)};
  }
  return Error(Errc::invalid_argument);
}

Result<std::uint64_t> apply_atomic(const KeyTable::Reader& keys, const wire::Atomic& atomic) {
  const auto range = keys.open(atomic.key, atomic.offset, atomic.size, Rights::read_write);
  if (!range) {
    return range.error();
  }
  if (range->region->place()) {
    return Error(Errc::mapping_failed);
  }
  if (range->bytes.size() != atomic.size) {
    return Error(Errc::invalid_argument);  // It crosses the end of a leased page.
  }
  return atomic.size == sizeof(std::uint32_t) ? change_word<std::uint32_t>(range->bytes, atomic)
                                              : change_word<std::uint64_t>(range->bytes, atomic);
}

}  // namespace

bool AtomicTarget::on_atomics(const Arrival& arrival) {
  const std::size_t count = arrival.body.size() / sizeof(wire::Atomic);
  if (count == 0 || count > wire::Atomic::most_in_frame ||
      arrival.body.size() % sizeof(wire::Atomic) != 0) {
    return false;
  }
  Answers* const answers =
      answers_.add_blank(*stream_.worker().blocks(), count * sizeof(wire::Fetched));
  if (answers == nullptr) {
    stream_.listener().abort(Errc::no_memory);
    return true;
  }
  answers->credits = arrival.credits;
  std::byte* place = FrameList<Answers>::room_of(*answers);
  const KeyTable::Reader keys = stream_.worker().read_keys();
  for (Decoder body(arrival.body); !body.rest().empty(); place += sizeof(wire::Fetched)) {
    const auto atomic = body.get<wire::Atomic>();
    const Result<std::uint64_t> old = apply_atomic(keys, atomic);
    store(place, wire::Fetched{atomic.operation, old ? *old : 0,
                               old ? 0 : static_cast<std::uint32_t>(old.error().code())});
    stream_.inbound().refused_requests.add(old ? 0 : 1);
  }
  return true;
}

void AtomicTarget::pump() {
  while (Answers* const answers = answers_.front()) {
    if (!stream_.send(wire::Kind::fetched, answers->bytes)) {
      return;
    }
    stream_.release(answers->credits);
    FrameList<Answers>::erase(*answers);
  }
}

}  // namespace railyard
