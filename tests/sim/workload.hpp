#pragma once

#include "sim/ledger.hpp"
#include "sim/tags.hpp"

namespace railyard::sim {

enum class Deed : std::uint8_t { send, burst, call, flush, put, get, atomic, take_back, tagged };

/// What the applications of one run do.
struct Mix {
  static Mix draw(Random& random);

  std::vector<Deed> deeds{};  ///< each entry is as likely as any other
  std::size_t largest = 300;
  unsigned follow_ups = 0;  ///< how many more operations callbacks may start
  unsigned deadline_percent = 0;
  unsigned cancel_percent = 0;
  unsigned retain_percent = 0;
  unsigned other_thread_percent = 0;
  unsigned unhandled_percent = 0;    ///< of sends, which go to a handler that is not set
  unsigned lost_region_percent = 0;  ///< of puts and gets, whose local region is destroyed early
  unsigned freeze_percent = 0;       ///< of the reads of lent buffers, which stop half way
  unsigned call_after_put_percent = 0;
  unsigned window_keys = 1;
  unsigned lease_percent = 0;      ///< of windows
  unsigned page_list_percent = 0;  ///< of puts and gets
  std::size_t most_windows = 6;
  bool has_backlog = false;  ///< on both sides; otherwise that is left to chance
};

/// The applications of both processes.
class Workload final : public Application {
 public:
  Workload(World& world, Ledger& ledger, Mix mix);

  /// Returns the connector's party.
  Party& add_session(Process& connector, Memory& its_memory, Process& acceptor,
                     Memory& other_memory);
  /// One party does one thing.
  void act();
  void act(Party& party);
  [[nodiscard]] bool draw_freeze() { return random_.chance(mix_.freeze_percent); }
  /// Ends the operation whose buffer is being read at this address.
  void give_up(const std::byte* source);
  /// Callbacks start nothing more.
  void wind_down() { mix_.follow_ups = 0; }
  [[nodiscard]] bool awaits_writable() const;
  TagWorkload& tags() { return tags_; }
  /// Between polls.
  void check_budgets(const Process& process) const;

  void on_accept(const Session& session, Bytes greeting) override;
  void on_session(const Session& session, SessionEvent event) override;
  void on_message(HandlerId id, const Message& message) override;
  void on_call(HandlerId id, const Message& message, Responder responder) override;

  /// Session `n` has parties `2n`, which connected, and `2n + 1`.
  std::deque<Party> parties;

 private:
  void act(Party& party, bool by_worker);
  void send(Party& party, bool by_worker);
  void send_burst(Party& party, bool by_worker);
  void call(Party& party, bool by_worker, std::size_t size);
  void answer(Operation& call);
  void flush(Party& party, bool by_worker);
  void transfer(Party& party, bool by_worker, Operation::Kind kind, const Operation* after);
  Result<OperationId> start_transfer(Operation& op, std::span<const Range> ranges,
                                     TransferOptions& options);
  void atomic(Party& party, bool by_worker);
  Window& choose_window(Memory& memory);
  void take_back(Party& party);

  std::size_t draw_size();
  Operation& draft(Operation::Kind kind, Party& party, bool by_worker, std::size_t size);
  Options options_for(Operation& op);
  void draw_deadline(Operation& op);
  void on_submitted(Operation& op, const Result<OperationId>& result);
  void cancel(Operation& op);
  void destroy_region(Operation& op);
  void on_ended(Operation& op, const Status& status);
  void retain(const Operation& op, const Message& message);

  World& world_;
  Random& random_;
  Ledger& ledger_;
  Mix mix_;
  std::size_t bytes_left_;
  TagWorkload tags_{world_, mix_};
};

}  // namespace railyard::sim
