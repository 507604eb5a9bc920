#pragma once

#include <memory>
#include <optional>

#include "base/list.hpp"
#include "pmd/lane.hpp"
#include "shm_pmd/copies.hpp"
#include "shm_pmd/payload_writer.hpp"

namespace railyard::shm {

class Port;

/// What a handshake yields, and a lane is made from.
struct LaneParts {
  Role role;
  Mapping segment;
  std::shared_ptr<const Channel> channel;
  std::uint64_t own_salt;
  std::uint64_t peer_salt;
  /// Whether both processes have membarrier.
  bool sleeper_pays;
  Attachment attachment;
};

/// A ring in each direction. Its port polls it while it is active. A quiet lane is parked instead,
/// and the peer wakes it through the socket.
class Lane final : public pmd::Lane, public pmd::SameHost, public ListHook<> {
 public:
  explicit Lane(LaneParts parts);
  ~Lane() override;

  std::byte* make_room(std::size_t size) override;
  void copy_in(std::byte* to, Bytes payload) override;
  void commit(std::size_t size, pmd::Flush flush) override;
  void flush() override;

  std::optional<pmd::RemoteMemory> expose(const pmd::LocalMemory& memory) override;
  std::optional<pmd::Import> import(const pmd::RemoteMemory& memory, std::size_t size) override;
  pmd::CopyState read(std::span<const pmd::Copy> copies, std::uint64_t cookie) override;
  pmd::CopyState write(std::span<const pmd::Copy> copies, std::uint64_t cookie) override;
  [[nodiscard]] pmd::MappedMemory mapping_of(const pmd::Import& import) const override {
    return copier_.mapping_of(import);
  }
  [[nodiscard]] bool prefers_read(std::size_t size) const override;
  void note_fetch(std::size_t size, bool by_read, Duration time) override;
  void expect_cold_pages() override { copier_.expect_cold_pages(); }
  [[nodiscard]] std::uint64_t stamp(unsigned group) const override { return copier_.stamp(group); }
  [[nodiscard]] bool stands(std::uint64_t stamp) const override { return copier_.stands(stamp); }
  std::shared_ptr<pmd::Gate> gate() override { return gate_; }
  void close() override;

  // For the port.

  void start(Port& port, pmd::LaneUser& user);
  [[nodiscard]] const Fd& socket() const { return channel_->socket; }
  /// Takes wake-ups, files and the peer's hang-up from the socket, and makes the lane active.
  void drain_socket();
  /// Delivers a batch of frames, and says how much work it did.
  std::size_t poll(Deadline now);

  /// Whether `poll` has done anything since this was last asked.
  bool take_busy() { return std::exchange(busy_, false); }
  /// Asks the peer for a wake-up. The request can be relied on only if `has_work` is false after a
  /// `sleeper_barrier`.
  void park();
  bool has_work();
  void unpark();

  /// Closes the lane, unless it has failed already.
  void fail(Error reason);
  [[nodiscard]] bool failed() const { return failure_.has_value(); }
  void report_failure() { user_->on_closed(*failure_); }

 private:
  /// A read is one copy, by the receiver alone. Frames are two, but the ends make them side by
  /// side.
  enum class Fetch : bool { frames, read };

  /// What a lane learns about long payloads. It is made at first use, so an idle lane stays small.
  struct Bulk {
    PayloadWriter payloads;
    ChoosersBySize<Fetch, mib, 16 * mib> fetches;
  };

  Bulk& bulk();
  std::size_t deliver(Deadline now);
  void on_full();
  void on_hung_up();
  void check_rings();
  void wake_reader();
  void wake_peer();
  [[nodiscard]] bool usable() const { return !failed() && !hung_up_; }

  std::shared_ptr<const Channel> channel_;
  std::shared_ptr<Gate> gate_;
  RingWriter writer_;
  RingReader reader_;
  Deadline backoff_ends_{};
  std::size_t frames_since_send_ = 0;
  bool sleeper_pays_;
  bool busy_ = false;
  bool hung_up_ = false;  ///< the peer has gone, but its last frames may still be in the ring
  std::optional<Error> failure_;
  pmd::LaneUser* user_ = nullptr;
  Port* port_ = nullptr;
  std::unique_ptr<Bulk> bulk_;
  Copier copier_;
};

}  // namespace railyard::shm
