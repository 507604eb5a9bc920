#pragma once

// What railyard-perf and its peer say to each other. One session serves one plan.

#include <cstdint>
#include <optional>
#include <string>

#include <railyard/memory.hpp>

#include "common/service.hpp"
#include "perf/checker.hpp"
#include "perf/plan.hpp"
#include "perf/row.hpp"

namespace railyard::perf {

namespace handler {

// Calls from the client.
inline constexpr HandlerId prepare = apps::perf_handlers;      ///< Setup, answered by a Key
inline constexpr HandlerId run = apps::perf_handlers + 1;      ///< Limit, answered by a RunTotals
inline constexpr HandlerId account = apps::perf_handlers + 2;  ///< a count, answered by an Account

// The measured traffic, in either direction.
inline constexpr HandlerId data = apps::perf_handlers + 3;  ///< a message or a call
inline constexpr HandlerId ping = apps::perf_handlers + 4;  ///< a message that asks for a pong
inline constexpr HandlerId pong = apps::perf_handlers + 5;
inline constexpr HandlerId moved = apps::perf_handlers + 6;  ///< the number of a put or get

inline constexpr HandlerId stop = apps::perf_handlers + 7;  ///< a message that ends `run` early

// Calls for patterns.
inline constexpr HandlerId measure = apps::perf_handlers + 8;  ///< Request, answered by a Row
inline constexpr HandlerId join = apps::perf_handlers + 9;  ///< Member, answered at the job's end

}  // namespace handler

/// What to measure for one row.
struct Request {
  std::string peer;
  std::optional<unsigned> peer_worker;
  std::optional<RailPair> pair{};  ///< the only one that may be used; it is not sent
  Plan plan;
  Limit limit;
  Location memory;
  Location peer_memory;
};

/// A process of a launcher's job.
struct Member {
  std::uint32_t rank = 0;
  std::uint32_t size = 0;
  std::string address;
};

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
Buffer encode(const RunTotals& totals);
Buffer encode(const Account& account);
Buffer encode(const Request& request);
Buffer encode(const Row& row);
Buffer encode(const Member& member);

/// The plan has passed its check.
Result<Setup> decode_setup(Bytes bytes);
Result<Key> decode_key(Bytes bytes);
Result<Limit> decode_limit(Bytes bytes);
Result<RunTotals> decode_totals(Bytes bytes);
Result<Account> decode_account(Bytes bytes);
Result<std::uint64_t> decode_count(Bytes bytes);
Result<Request> decode_request(Bytes bytes);
/// Adds what was measured to `row`, which has the plan.
Result<Row> decode_row(Bytes bytes, Row row);
Result<Member> decode_member(Bytes bytes);

}  // namespace railyard::perf
