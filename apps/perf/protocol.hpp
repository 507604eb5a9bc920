#pragma once

// What railyard-perf and its peer say to each other. One session serves one plan.

#include <cstdint>

#include <railyard/memory.hpp>

#include "common/service.hpp"
#include "perf/checker.hpp"
#include "perf/plan.hpp"

namespace railyard::perf {

namespace handler {

// Calls from the client.
inline constexpr HandlerId prepare = apps::perf_handlers;      ///< Setup, answered by a Key
inline constexpr HandlerId run = apps::perf_handlers + 1;      ///< Limit, answered by a Tally
inline constexpr HandlerId account = apps::perf_handlers + 2;  ///< a count, answered by an Account

// The measured traffic, in either direction.
inline constexpr HandlerId data = apps::perf_handlers + 3;  ///< a message or a call
inline constexpr HandlerId ping = apps::perf_handlers + 4;  ///< a message that asks for a pong
inline constexpr HandlerId pong = apps::perf_handlers + 5;
inline constexpr HandlerId moved = apps::perf_handlers + 6;  ///< the number of a put or get

inline constexpr HandlerId stop = apps::perf_handlers + 7;  ///< a message that ends `run` early

}  // namespace handler

struct Setup {
  Plan plan;
  Location memory;  ///< the server's
  Key key;          ///< to the client's buffer, if the server needs one
};

/// A side's totals since its session began.
struct Account {
  std::uint64_t issued = 0;
  Faults faults;
};

Buffer encode(const Setup& setup);
Buffer encode(const Key& key);
Buffer encode(const Limit& limit);
Buffer encode(const Tally& tally);
Buffer encode(const Account& account);

/// The plan has passed its check.
Result<Setup> decode_setup(Bytes bytes);
Result<Key> decode_key(Bytes bytes);
Result<Limit> decode_limit(Bytes bytes);
Result<Tally> decode_tally(Bytes bytes);
Result<Account> decode_account(Bytes bytes);
Result<std::uint64_t> decode_count(Bytes bytes);

}  // namespace railyard::perf
