#pragma once

// One session on a lane that the test plays the far end of, frame by frame.

#include <deque>
#include <vector>

#include "config/settings.hpp"
#include "discovery/peer_activity.hpp"
#include "lcore/eal.hpp"
#include "session/session_core.hpp"
#include "support/expect.hpp"

namespace railyard::test {

/// On RDMA copies are posted, and end only when the test says so. On shared memory they end at
/// once.
enum class Like : bool { rdma, shm };

class ScriptedLane final : public pmd::Lane, public pmd::SameHost {
 public:
  struct Gate final : pmd::Gate {
    bool withdraw(pmd::GroupMask /*groups*/) override { return false; }
    void fence() override { fenced = true; }
    bool fenced = false;
  };

  explicit ScriptedLane(Like like)
      : pmd::Lane({.frame_size = pmd::standard_frame_size,
                   .ordered = true,
                   .lossless = true,
                   .durable = like == Like::shm,
                   .checked = true,
                   .reads = true,
                   .writes = true,
                   .same_host = like == Like::shm ? this : nullptr}) {}

  std::byte* make_room(std::size_t size) override {
    room_.assign(size, std::byte{0xcc});
    return closed || full ? nullptr : room_.data();
  }
  void commit(std::size_t size, pmd::Flush /*flush*/) override {
    room_.resize(size);
    sent.push_back(room_);
  }
  void flush() override {}
  std::optional<pmd::RemoteMemory> expose(const pmd::LocalMemory& memory) override {
    return memory.handle != nullptr ? std::optional(pmd::RemoteMemory{1, 1, 3}) : std::nullopt;
  }
  std::optional<pmd::Import> import(const pmd::RemoteMemory& memory,
                                    std::size_t /*size*/) override {
    return pmd::Import{memory};
  }
  pmd::CopyState read(std::span<const pmd::Copy> copies, std::uint64_t cookie) override {
    for (const pmd::Copy& copy : copies) {
      std::memset(copy.local, 0xdd, copy.size);
    }
    if (capabilities().same_host != nullptr) {
      return pmd::CopyState::done;
    }
    posted.push_back(cookie);
    return pmd::CopyState::posted;
  }
  [[nodiscard]] bool prefers_read(std::size_t /*size*/) const override { return likes_reads; }
  void note_fetch(std::size_t size, bool by_read, Duration /*time*/) override {
    fetches.emplace_back(size, by_read);
  }
  [[nodiscard]] pmd::MappedMemory mapping_of(const pmd::Import& /*import*/) const override {
    return {};
  }
  void expect_cold_pages() override {}
  [[nodiscard]] std::uint64_t stamp(unsigned /*group*/) const override { return 0; }
  [[nodiscard]] bool stands(std::uint64_t /*stamp*/) const override { return false; }
  std::shared_ptr<pmd::Gate> gate() override { return the_gate; }
  void close() override { closed = true; }

  std::deque<Buffer> sent;
  std::deque<std::uint64_t> posted;
  std::shared_ptr<Gate> the_gate = std::make_shared<Gate>();
  bool closed = false;
  bool full = false;
  bool likes_reads = true;
  std::vector<std::pair<std::size_t, bool>> fetches;

 private:
  Buffer room_;
};

class ScriptedPort final : public pmd::Port {
 public:
  pmd::Lane& attach(std::unique_ptr<pmd::Lane> attached, pmd::LaneUser& its_user) override {
    user = &its_user;
    lane_ = std::move(attached);
    return *lane_;
  }
  std::size_t poll(Deadline /*now*/) override {
    for (; !incoming.empty() && user != nullptr && !lane().closed; incoming.pop_front()) {
      user->on_frame(incoming.front());
    }
    if (user != nullptr && lane().closed && fence_ends) {
      std::exchange(user, nullptr)->on_closed(Errc::closed);
    }
    return 0;
  }
  [[nodiscard]] int fd() const override { return -1; }
  bool prepare_wait() override { return true; }

  ScriptedLane& lane() { return static_cast<ScriptedLane&>(*lane_); }

  std::deque<Buffer> incoming;
  pmd::LaneUser* user = nullptr;
  bool fence_ends = true;

 private:
  std::unique_ptr<pmd::Lane> lane_;
};

/// Takes any memory, so that a lane like RDMA's reaches every region.
struct ScriptedRegistrar final : pmd::Registrar {
  struct Registration final : pmd::Registration {
    [[nodiscard]] pmd::MemoryHandle handle() const override { return {1, 1}; }
  };

  Result<std::unique_ptr<pmd::Registration>> register_memory(MutableBytes /*memory*/,
                                                             Rights /*rights*/) override {
    return std::unique_ptr<pmd::Registration>(std::make_unique<Registration>());
  }
  Result<std::unique_ptr<pmd::Registration>> register_dma_buf(MutableBytes memory, Rights rights,
                                                              const DmaBuf& /*exported*/) override {
    return register_memory(memory, rights);
  }
};

class ScriptedSession : Immovable {
 public:
  static constexpr std::uint64_t peer_incarnation = 7;
  static constexpr LaneId lane_id = 3;

  /// Making `blocks` takes most of the time, so sessions may share them, one after another.
  explicit ScriptedSession(Config config = {}, Like like = Like::rdma,
                           std::shared_ptr<BlockPool> blocks = {}) {
    must(start_eal());
    set_log_level(LogLevel::error);
    must(config.set("no-auth", "true"));
    const Settings settings = must(resolve_settings(config));
    checksums_ = settings.checksums;
    memory = std::make_shared<MemoryDomain>(1, must(KeyTable::create(1)));
    memory->await = [this](std::unique_ptr<Revocation> begun) { revocation = std::move(begun); };
    if (like == Like::rdma) {
      must(memory->registry->add_rail(0, {std::make_shared<ScriptedRegistrar>()}));
    }
    const SessionSettings& limits = settings.session;
    host = std::make_shared<SessionHost>(SessionHost::Parts{
        0, limits, memory, std::make_shared<NoSlowPath>(),
        must(PollLoop::create(limits.operations, 0)),
        blocks ? std::move(blocks)
               : must(BlockPool::create(limits.send_budget, limits.receive_budget, 0)),
        must(OpPool::create(limits.operations, 0))});
    host->adopt();
    host->handlers().set(1, MessageHandler([this](const Message& message) {
                           received.emplace_back(message.text());
                         }));
    host->loop().add(port);

    const SessionRef core = SessionCore::create(host, SessionCore::Role::acceptor, "peer", {});
    core->join();
    core->attach({.id = lane_id,
                  .port = {0, port, like == Like::rdma},
                  .lane = std::make_unique<ScriptedLane>(like),
                  .counters = counters,
                  .info = {.peer = "peer",
                           .peer_incarnation = peer_incarnation,
                           .local_nid = {},
                           .peer_nid = {},
                           .driver = {}},
                  .checksums = checksums_,
                  .peer_max_message_size = max_message_size,
                  .activity = activity});
    session = Access::make<Session>(*core);
    say(wire::Kind::hello);
    say(wire::Kind::ack, Encoder().put(wire::Ack{1, 0, 0}).append(Buffer(1)).bytes());  // its probe
  }

  ~ScriptedSession() {
    port->fence_ends = true;
    host->drain({});
    until([&] { return host->drained(); });
    host->stop();
  }

  /// The peer's next frame, with `header` as it stands.
  Buffer frame(wire::Kind kind, Bytes body = {}) {
    header.kind = kind;
    Encoder encoder;
    encoder.put(header).append(body);
    header.number += wire::is_numbered(kind) ? 1U : 0U;
    return checksums_ ? encoder.put(checksum(encoder.bytes())).take() : encoder.take();
  }
  void feed(Buffer bytes) const {
    port->incoming.push_back(std::move(bytes));
    host->poll();
  }
  void say(wire::Kind kind, Bytes body = {}) { feed(frame(kind, body)); }

  /// The body of the next frame of this kind that the session has sent, if any.
  std::optional<Buffer> heard(wire::Kind kind) const {
    for (auto& sent = port->lane().sent; !sent.empty();) {
      const Buffer next = std::move(sent.front());
      sent.pop_front();
      if (load<wire::Header>(next.data()).kind == kind) {
        return Buffer(next.begin() + sizeof(wire::Header), next.end());
      }
    }
    return std::nullopt;
  }

  template <class Condition>
  void until(const Condition& condition) const {
    for (const Deadline limit = after(std::chrono::minutes(1)); !condition(); host->poll()) {
      ASSERT_LT(Clock::now(), limit);
    }
  }

  wire::Header header{0, 0, 0, wire::base_credits, wire::Kind::ack, 0};
  std::vector<std::string> received;
  std::unique_ptr<Revocation> revocation;
  std::shared_ptr<MemoryDomain> memory;
  std::shared_ptr<SessionHost> host;
  std::shared_ptr<ScriptedPort> port = std::make_shared<ScriptedPort>();
  std::shared_ptr<LaneCounters> counters = std::make_shared<LaneCounters>();
  std::shared_ptr<PeerActivity> activity = std::make_shared<PeerActivity>();
  Session session;

 private:
  struct NoSlowPath final : SessionControl {
    void on_answer(SessionRef /*session*/, LaneId /*lane*/) override {}
    void on_closed(SessionRef /*session*/, LaneId /*lane*/,
                   std::optional<Error> /*failure*/) override {}
    void on_stalled(SessionRef /*session*/, LaneId /*lane*/, Duration /*silence*/) override {}
    void on_silent(SessionRef /*session*/, Duration /*silence*/) override {}
    void on_bulk(SessionRef /*session*/) override {}
    void on_busy(SessionRef /*session*/, LaneId /*lane*/) override {}
    void park(SessionRef /*session*/) override {}
    void reopen(SessionRef /*session*/) override {}
    void serve_gpus(SessionRef /*session*/, const Gpus& /*gpus*/) override {}
    void forget(SessionRef /*session*/, bool /*tell_peer*/) override {}
  };

  bool checksums_ = false;
};

}  // namespace railyard::test
