#include "perf/protocol.hpp"

namespace railyard::perf {
namespace {

constexpr std::uint32_t flag_verify = 1;
constexpr std::uint32_t flag_bidirectional = 2;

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

Buffer encode(const Tally& tally) {
  Encoder encoder;
  return encoder.put(tally.messages)
      .put(tally.elapsed.count())
      .put(tally.longest_stall.count())
      .take();
}

Result<Tally> decode_tally(Bytes bytes) {
  Decoder decoder(bytes);
  return if_complete(
      decoder, Tally{decoder.get<std::uint64_t>(), get_duration(decoder), get_duration(decoder)});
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

}  // namespace railyard::perf
