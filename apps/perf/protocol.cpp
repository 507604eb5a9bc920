#include "perf/protocol.hpp"

#include <bit>
#include <cmath>

namespace railyard::perf {
namespace {

constexpr std::uint32_t flag_verify = 1;
constexpr std::uint32_t flag_bidirectional = 2;
constexpr std::uint32_t any_worker = UINT32_MAX;

Bytes key_bytes(const Key& key) { return key == Key() ? Bytes() : key.encoded(); }
Result<Key> key_from(Bytes bytes) { return bytes.empty() ? Key() : Key::decode(bytes); }

Duration get_duration(Decoder& decoder) { return Duration(decoder.get<std::int64_t>()); }

template <class T>
Result<T> if_complete(const Decoder& decoder, const T& value) {
  if (!decoder.ok()) {
    return apps::malformed("railyard-perf message");
  }
  return value;
}

}  // namespace

Buffer encode(const Setup& setup) {
  const Plan& plan = setup.plan;
  Encoder encoder;
  encoder.put((plan.verify ? flag_verify : 0U) | (plan.bidirectional ? flag_bidirectional : 0U));
  encoder.put(plan.test).put(plan.op).put(setup.memory.kind);
  encoder.put(plan.size).put(plan.pages).put(plan.depth).put(plan.burst);
  encoder.put_bytes(key_bytes(setup.key));
  if (setup.memory.kind == MemoryKind::cuda) {
    encoder.put(setup.memory.gpu);
  }
  return encoder.take();
}

Result<Setup> decode_setup(Bytes bytes) {
  Decoder decoder(bytes);
  const auto flags = decoder.get<std::uint32_t>();
  if (auto known = apps::check_flags(flags, flag_verify | flag_bidirectional); !known) {
    return known.error();
  }
  Plan plan{.verify = (flags & flag_verify) != 0,
            .bidirectional = (flags & flag_bidirectional) != 0};
  plan.test = decoder.get<Test>();
  plan.op = decoder.get<Op>();
  Location memory{.kind = decoder.get<MemoryKind>()};
  plan.size = decoder.get<std::uint64_t>();
  plan.pages = decoder.get<std::uint32_t>();
  plan.depth = decoder.get<std::uint32_t>();
  plan.burst = decoder.get<std::uint32_t>();
  const auto key = key_from(decoder.get_bytes());
  if (memory.kind == MemoryKind::cuda) {
    memory.gpu = decoder.get<std::uint32_t>();
  }
  if (!decoder.ok() || !key) {
    return apps::malformed("plan");
  }
  if (memory.kind > MemoryKind::cuda) {
    return fail(Errc::incompatible, "this railyardd lacks that kind of memory; upgrade it");
  }
  if (auto checked = plan.check(); !checked) {
    return checked.error();
  }
  return Setup{plan, memory, *key};
}

Buffer encode(const Key& key) { return Encoder().put_bytes(key_bytes(key)).take(); }

Result<Key> decode_key(Bytes bytes) {
  Decoder decoder(bytes);
  const Bytes key = decoder.get_bytes();
  return decoder.ok() ? key_from(key) : apps::malformed("key");
}

Buffer encode(const Limit& limit) {
  return Encoder().put(limit.messages).put(limit.time.count()).take();
}

Result<Limit> decode_limit(Bytes bytes) {
  Decoder decoder(bytes);
  return if_complete(decoder, Limit{decoder.get<std::uint64_t>(), get_duration(decoder)});
}

Buffer encode(const RunTotals& totals) {
  Encoder encoder;
  return encoder.put(totals.messages)
      .put(totals.elapsed.count())
      .put(totals.longest_stall.count())
      .take();
}

Result<RunTotals> decode_totals(Bytes bytes) {
  Decoder decoder(bytes);
  return if_complete(decoder, RunTotals{decoder.get<std::uint64_t>(), get_duration(decoder),
                                        get_duration(decoder)});
}

Buffer encode(const Account& account) {
  const auto& [lost, duplicated, reordered, corrupt] = account.faults;
  return Encoder().put(account.issued).put(lost).put(duplicated).put(reordered).put(corrupt).take();
}

Result<Account> decode_account(Bytes bytes) {
  Decoder decoder(bytes);
  const auto count = [&] { return decoder.get<std::uint64_t>(); };
  return if_complete(decoder, Account{count(), {count(), count(), count(), count()}});
}

Result<std::uint64_t> decode_count(Bytes bytes) {
  Decoder decoder(bytes);
  return if_complete(decoder, decoder.get<std::uint64_t>());
}

Buffer encode(const Request& request) {
  Encoder encoder;
  encoder.put_bytes(encode(Setup{request.plan, request.peer_memory, Key()}));
  encoder.put_bytes(encode(request.limit)).put(request.memory.kind).put(request.memory.gpu);
  return encoder.put(request.peer_worker.value_or(any_worker)).put_text(request.peer).take();
}

Result<Request> decode_request(Bytes bytes) {
  Decoder decoder(bytes);
  const auto setup = decode_setup(decoder.get_bytes());
  const auto limit = setup ? decode_limit(decoder.get_bytes()) : setup.error();
  if (!limit) {
    return limit.error();
  }
  const Location memory{decoder.get<MemoryKind>(), decoder.get<std::uint32_t>()};
  const auto worker = decoder.get<std::uint32_t>();
  if (memory.kind > MemoryKind::cuda || setup->plan.bidirectional) {
    return fail(Errc::incompatible, "this railyardd cannot measure that for another; upgrade it");
  }
  return if_complete(
      decoder, Request{.peer = decoder.get_text(),
                       .peer_worker = worker == any_worker ? std::nullopt : std::optional(worker),
                       .plan = setup->plan,
                       .limit = *limit,
                       .memory = memory,
                       .peer_memory = setup->memory});
}

Buffer encode(const Row& row) {
  Encoder encoder;
  encoder.put_bytes(encode(row.totals)).put(row.faults).put<std::uint32_t>(row.peer_worker);
  encoder.put_text(row.rails.front().nid).put_text(row.rails.front().driver);
  const auto [mean, p50, p99, p999, max] = row.latency.value_or(Row::Latency());
  for (const double time : {mean, p50, p99, p999, max}) {
    encoder.put(std::bit_cast<std::uint64_t>(time));
  }
  const Row::Submit submit = row.submit.value_or(Row::Submit());
  encoder.put(submit.p50.count()).put(submit.max.count());
  return encoder.put(static_cast<std::uint8_t>(row.rails.front().encrypted)).take();
}

Result<Row> decode_row(Bytes bytes, Row row) {
  Decoder decoder(bytes);
  const auto totals = decode_totals(decoder.get_bytes());
  if (!totals) {
    return totals.error();
  }
  row.totals = *totals;
  row.faults = decoder.get<Faults>();
  row.peer_worker = decoder.get<std::uint32_t>();
  row.rails = {{decoder.get_text(), decoder.get_text()}};
  // Whatever the bits, it must fit a `Duration`.
  const auto time = [&] {
    return std::fmax(std::fmin(std::bit_cast<double>(decoder.get<std::uint64_t>()), 1e18), 0);
  };
  const Row::Latency latency{time(), time(), time(), time(), time()};
  const Row::Submit submit{get_duration(decoder), get_duration(decoder)};
  row.rails.front().encrypted = decoder.get<std::uint8_t>() != 0;
  if (row.plan.test == Test::lat) {
    row.latency = latency;
  } else if (row.plan.test == Test::pages) {
    row.submit = submit;
  }
  return if_complete(decoder, row);
}

Buffer encode(const Member& member) {
  return Encoder().put(member.rank).put(member.size).put_text(member.address).take();
}

Result<Member> decode_member(Bytes bytes) {
  Decoder decoder(bytes);
  const auto number = [&] { return decoder.get<std::uint32_t>(); };
  return if_complete(decoder, Member{number(), number(), decoder.get_text()});
}

}  // namespace railyard::perf
