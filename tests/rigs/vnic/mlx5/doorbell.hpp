// The registers through which a program tells an mlx5 device of its sends.
#pragma once

#include "core/host.hpp"

namespace vnic::mlx5 {

class Qp;

/// The start of a WQE, as BlueFlame copies it.
using WqeWords = std::array<std::uint64_t, 32>;

/// A register with two halves, which any number of QPs share. Hardware sees every write; the model
/// sees the last one in each half, and clears it. So a write releases its own QP's WQEs up to the
/// one that it names, and all that the other QPs have in their records, because it may have
/// overwritten their doorbells. Without a write, nothing is released.
class Doorbell {
 public:
  static constexpr std::size_t size = 2 * sizeof(WqeWords);

  struct Shape {
    std::shared_ptr<Mapping> pages;
    std::size_t offset;
    bool blueflame;
    bool one_thread;
  };

  Doorbell(Shape shape, Counters& counters) : shape_(std::move(shape)), counters_(counters) {}

  /// Has the QPs fetch what has been rung, and says whether anything was.
  bool poll();

  std::vector<Qp*> qps;

 private:
  [[nodiscard]] std::atomic_ref<std::uint64_t> word(std::size_t half, std::size_t index) const;
  [[nodiscard]] Qp& named_by(std::uint64_t doorbell) const;
  /// All but the first word, which is left 0.
  WqeWords take_copy(std::size_t half);
  void check_copy(const WqeWords& copy, const Qp& qp);

  Shape shape_;
  Counters& counters_;
  /// The WQE that the last write named, if no other can have been copied since.
  std::optional<WqeWords> previous_ = WqeWords{};
};

}  // namespace vnic::mlx5
