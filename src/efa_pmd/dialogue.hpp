#pragma once

#include <unordered_map>

#include "efa_pmd/courier.hpp"

namespace railyard::efa {

class Dialogues;

/// Messages between two managers, whole, in order and once each. It begins with a probe, which
/// finds a version that both speak and learns the other's incarnation. One message is on its way at
/// a time, and is repeated until it is acknowledged. The slow path owns it.
class Dialogue : Immovable {
 public:
  /// It may leave the dialogue from inside any of these.
  class User : Immovable {
   public:
    virtual void on_message(Word word, Decoder fields) = 0;
    /// The probe was answered, or a message acknowledged, and nothing more is waiting.
    virtual void on_idle() {}
    /// The last call.
    virtual void on_end(const Error& reason) = 0;

   protected:
    User() = default;
    ~User() = default;
  };

  /// What has been sent is still delivered, unless the probe is unanswered.
  struct Leave {
    void operator()(Dialogue* dialogue) const { dialogue->leave(); }
  };
  using Ref = std::unique_ptr<Dialogue, Leave>;

  Dialogue(Dialogues& all, std::uint64_t id, const Metadata& peer, std::uint8_t version)
      : all_(all), id_(id), peer_(peer), version_(version) {}

  [[nodiscard]] const Station& peer() const { return peer_.manager; }
  [[nodiscard]] bool idle() const { return stage_ == Stage::open && outgoing_.empty(); }
  [[nodiscard]] std::size_t backlog() const { return outgoing_.size(); }
  void report_to(User& user) { user_ = &user; }
  /// From now on silence does not end it. The peer's exit or restart still does.
  void endure() { endures_ = true; }
  /// `fields` is shorter than `longest_message`.
  void send(Word word, Bytes fields = {});

 private:
  friend class Dialogues;
  enum class Stage : std::uint8_t { probing, open, ended };

  void leave();
  void start_transmitting();
  void transmit();
  void post(PacketKind kind, Bytes body = {});
  void on_packet(const Packet& packet, Bytes body);
  void on_probe_answer(const Packet& packet);
  void on_failure(const Error& reason);
  void go_on();
  void end(const Error& reason);

  Dialogues& all_;
  std::uint64_t id_;
  Metadata peer_;
  std::uint8_t version_;
  Stage stage_ = Stage::probing;
  User* user_ = nullptr;
  bool endures_ = false;

  std::list<Buffer> outgoing_;
  std::uint32_t acknowledged_ = 0;
  std::uint32_t received_ = 0;
  unsigned tries_ = 0;
  Deadline first_try_{};
  Subscription timer_;
};

/// All the dialogues of one rail, and its manager queue pair. It outlives their users.
class Dialogues : Immovable {
 public:
  struct Settings {
    Duration patience{};  ///< for the answer to one packet
    Versions versions{};
  };

  /// `on_visitor` gets each dialogue that a peer begins, with its first message.
  Dialogues(EventLoop& loop, std::shared_ptr<const Nic> nic, HandleTable& handles,
            MessageQueue queue, const Settings& settings,
            Function<void(Dialogue::Ref, Word, Decoder)> on_visitor);

  [[nodiscard]] Metadata metadata() const { return {courier_.station(), incarnation_}; }
  Dialogue::Ref begin(const Metadata& peer, Dialogue::User& user);
  /// Whether any has something left to deliver.
  [[nodiscard]] bool busy() const;

 private:
  friend class Dialogue;

  void on_packet(const Packet& packet, Bytes body);
  void welcome(const Packet& packet, Bytes body);
  void answer(const Packet& question, PacketKind kind);
  [[nodiscard]] Packet header(PacketKind kind, std::uint8_t version) const;

  EventLoop& loop_;
  Settings settings_;
  std::uint64_t incarnation_;
  Function<void(Dialogue::Ref, Word, Decoder)> on_visitor_;
  Courier courier_;
  // Shared, so that a dialogue survives being left from inside its own call.
  std::unordered_map<std::uint64_t, std::shared_ptr<Dialogue>> dialogues_;
  std::size_t left_ = 0;  ///< of those, how many have no user
};

}  // namespace railyard::efa
