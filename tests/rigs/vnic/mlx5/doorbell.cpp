#include "mlx5/doorbell.hpp"

#include "mlx5/qp.hpp"

namespace vnic::mlx5 {

std::atomic_ref<std::uint64_t> Doorbell::word(std::size_t half, std::size_t index) const {
  return std::atomic_ref(
      reinterpret_cast<WqeWords*>(shape_.pages->data() + shape_.offset)[half][index]);
}

Qp& Doorbell::named_by(std::uint64_t doorbell) const {
  const std::uint64_t number = be64toh(doorbell) >> 8 & mask_24;
  const auto found = std::ranges::find(qps, number, &Qp::number);
  if (found == qps.end()) {
    die("a doorbell names QP " + std::to_string(number) + ", which does not use that register");
  }
  return **found;
}

bool Doorbell::poll() {
  std::array<std::uint64_t, 2> writes{};
  for (std::size_t half = 0; half < writes.size(); ++half) {
    if (word(half, 0).load(std::memory_order_relaxed) != 0) {
      writes[half] = word(half, 0).exchange(0);
    }
  }
  if (writes[0] == 0 && writes[1] == 0) {
    return false;
  }

  std::size_t by_name = 0;
  std::size_t others = 0;
  for (const std::uint64_t doorbell : writes) {
    if (doorbell != 0) {
      Qp& named = named_by(doorbell);
      by_name += named.fetch_through(doorbell);
      for (Qp* qp : qps) {
        others += qp == &named ? 0 : qp->fetch_recorded();
      }
    }
  }
  const std::array copies{take_copy(0), take_copy(1)};
  for (std::size_t half = 0; half < writes.size(); ++half) {
    counters_.doorbells += writes[half] != 0 ? 1 : 0;
    counters_.blueflames += writes[half] != 0 && copies[half] != WqeWords{} ? 1 : 0;
  }

  // A record is written before its copy, so if none is ahead now, no later copy had begun.
  const bool alone = by_name == 1 && others == 0 && (writes[0] == 0 || writes[1] == 0) &&
                     (shape_.one_thread || qps.size() == 1) &&
                     std::ranges::none_of(qps, &Qp::has_unfetched);
  if (alone) {
    const std::size_t half = writes[0] != 0 ? 0 : 1;
    check_copy(copies[half], named_by(writes[half]));
  } else {
    previous_.reset();
  }
  std::ranges::for_each(qps, &Qp::start);
  return true;
}

WqeWords Doorbell::take_copy(std::size_t half) {
  WqeWords copy{};
  for (std::size_t i = 1; i < copy.size(); ++i) {
    if (word(half, i).load(std::memory_order_relaxed) != 0) {
      copy[i] = word(half, i).exchange(0);
    }
  }
  if (!shape_.blueflame && copy != WqeWords{}) {
    die("a WQE was copied to a register whose BlueFlame size is 0; write only its first 8 bytes");
  }
  return copy;
}

// A word may still be unwritten, or be from the end of the copy before.
void Doorbell::check_copy(const WqeWords& copy, const Qp& qp) {
  const WqeWords& wqe = qp.last_fetched();
  const std::size_t words = std::min<std::size_t>(wqe.size(), 2 * (be64toh(wqe[0]) & 0x3f));
  for (std::size_t i = 1; previous_ && i < words; ++i) {
    if (copy[i] != 0 && copy[i] != wqe[i] && copy[i] != (*previous_)[i]) {
      die("a BlueFlame copy for QP " + std::to_string(qp.number()) +
          " differs from its WQE at byte " + std::to_string(i * sizeof wqe[0]));
    }
  }
  previous_ = wqe;
}

}  // namespace vnic::mlx5
