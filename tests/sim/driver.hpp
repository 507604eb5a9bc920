#pragma once

// The driver contract, over the simulated fabric.

#include "pmd/rail.hpp"
#include "sim/fabric.hpp"
#include "stream/lane_state.hpp"

namespace railyard::sim {

class Port;

class Lane final : public pmd::Lane, public pmd::Tails, public pmd::SameHost {
 public:
  Lane(World& world, std::shared_ptr<End> end)
      : pmd::Lane(with_parts(end->rail, this, this)), world_(world), end_(std::move(end)) {}
  ~Lane() override { end_->stop(Errc::closed); }

  std::byte* make_room(std::size_t size) override;
  void commit(std::size_t size, pmd::Flush flush) override;
  void flush() override { end_->flush(); }
  void commit_with_tail(std::size_t size, Bytes tail) override;
  std::size_t receive_tail(MutableBytes into) override;
  void skip_tail() override;
  std::optional<pmd::RemoteMemory> expose(const pmd::LocalMemory& memory) override;
  std::optional<pmd::Import> import(const pmd::RemoteMemory& memory, std::size_t size) override;
  [[nodiscard]] bool prefers_read(std::size_t size) const override { return size % 3 != 0; }
  void note_fetch(std::size_t /*size*/, bool /*by_read*/, Duration /*time*/) override {}
  void expect_cold_pages() override {}
  [[nodiscard]] pmd::MappedMemory mapping_of(const pmd::Import& import) const override;
  [[nodiscard]] std::uint64_t stamp(unsigned group) const override {
    return end_->generations[group] * pmd::exposure_groups + group;
  }
  [[nodiscard]] bool stands(std::uint64_t stamp) const override {
    return end_->peer->generations[stamp % pmd::exposure_groups] == stamp / pmd::exposure_groups;
  }
  pmd::CopyState read(std::span<const pmd::Copy> copies, std::uint64_t cookie) override;
  pmd::CopyState write(std::span<const pmd::Copy> copies, std::uint64_t cookie) override;
  std::shared_ptr<pmd::Gate> gate() override { return capabilities().reads ? end_ : nullptr; }
  [[nodiscard]] std::optional<std::uint64_t> batch_at_fault() const override {
    return end_->batch_at_fault;
  }
  bool is_cut() override { return end_->retries_in_vain(); }
  void close() override;

 private:
  friend class Port;

  static pmd::Capabilities with_parts(const Rail& rail, pmd::Tails* tails, pmd::SameHost* host) {
    pmd::Capabilities all = rail.capabilities;
    all.tails = all.tail_size != 0 ? tails : nullptr;
    all.same_host = rail.is(NetType::shm) ? host : nullptr;
    return all;
  }

  std::size_t serve(std::size_t most);
  void take_packet();
  std::size_t take_tail(std::size_t most, std::byte* into);
  pmd::CopyState post(Packet::Type type, std::span<const pmd::Copy> copies, std::uint64_t cookie);
  [[nodiscard]] bool are_exposed(std::span<const pmd::Copy> copies) const;
  pmd::CopyState read_at_once(std::span<const pmd::Copy> copies);
  pmd::CopyState write_at_once(std::span<const pmd::Copy> copies);
  void inspect(const Packet& frame);
  void trace(std::string_view verb, const Packet& frame) const;
  void check_selection() const;

  World& world_;
  std::shared_ptr<End> end_;
  const Port* port_ = nullptr;
  LaneState* state_ = nullptr;
  Packet claimed_;
  std::vector<std::weak_ptr<void>> mappings_;
  std::size_t tail_left_ = 0;
  std::size_t tail_unwanted_ = 0;
  std::size_t taken_of_piece_ = 0;
  bool closed_ = false;
};

/// All of a process's lanes, whatever their rails.
class Port final : public pmd::Port {
 public:
  explicit Port(World& world) : world_(world), burst_(world.random.one_of({1U, 4U, 64U, 64U})) {}

  pmd::Lane& attach(std::unique_ptr<pmd::Lane> lane, pmd::LaneUser& user) override;
  std::size_t poll(Deadline now) override;
  [[nodiscard]] int fd() const override { return -1; }
  bool prepare_wait() override { return true; }

  /// Null unless the lane is attached.
  [[nodiscard]] LaneState* find(LaneId id) const;
  void trace_lanes() const;

 private:
  friend class Lane;

  World& world_;
  std::size_t burst_;
  std::vector<std::unique_ptr<Lane>> lanes_;
};

class Registrar final : public pmd::Registrar {
 public:
  explicit Registrar(Rail& rail) : rail_(rail) {}
  Result<std::unique_ptr<pmd::Registration>> register_memory(MutableBytes memory,
                                                             Rights rights) override;
  Result<std::unique_ptr<pmd::Registration>> register_dma_buf(MutableBytes memory, Rights rights,
                                                              const DmaBuf& /*exported*/) override {
    return register_memory(memory, rights);
  }

 private:
  Rail& rail_;
};

}  // namespace railyard::sim
