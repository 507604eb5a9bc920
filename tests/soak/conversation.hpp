#pragma once

#include <array>
#include <optional>
#include <random>

#include "soak/slots.hpp"

namespace railyard::soak {

/// What the conversations with one peer have done.
struct Tally {
  std::uint64_t operations = 0;
  std::uint64_t bytes = 0;
  /// For each slot, so that one operation that never ends shows.
  std::array<std::uint64_t, slot_count> turns{};
  std::uint64_t finished = 0;
  std::uint64_t lost = 0;
};

/// A session of random operations, with one under way for each slot.
class Conversation {
 public:
  /// After `length` operations it closes the session.
  Conversation(Node& node, const Worker& worker, std::string peer, std::uint64_t length,
               Tally& tally);
  Conversation(const Conversation&) = delete;
  Conversation& operator=(const Conversation&) = delete;

  /// Starts what can be started. False once the session is down and every operation has ended.
  bool step();
  void wind_up() { left_ = 0; }

 private:
  enum class Stage : std::uint8_t { opening, open, checking, closing, failed };
  struct Turn {
    bool busy = false;
    std::uint64_t puts = 0;
    std::optional<std::uint64_t> to_get_back;
  };

  void start(std::size_t slot);
  Status send_copy(std::size_t slot);
  Status send(std::size_t slot);
  Status call(std::size_t slot);
  Status put(std::size_t slot);
  Status get(std::size_t slot);
  Range range(std::size_t slot, std::uint64_t number) const;
  Status numbered(const Result<OperationId>& accepted);
  /// Says whether the operation succeeded.
  bool end(std::size_t slot, const Status& status, std::size_t bytes);
  void fail(const Error& error);

  std::string peer_;
  std::uint64_t left_;
  Tally& tally_;
  std::mt19937_64 random_{std::random_device()()};
  std::uint64_t next_ = random_();
  Slots slots_;
  Session session_;
  Key key_;
  Stage stage_ = Stage::opening;
  std::array<Turn, slot_count> turns_{};
};

}  // namespace railyard::soak
