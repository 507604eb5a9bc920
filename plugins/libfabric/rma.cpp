#include "rma.hpp"

#include <cstring>

#include <railyard/device.hpp>

#include "info.hpp"

namespace railyard::ofi {
namespace {

/// The call that takes one of libfabric's keys, and gives a `Key`.
constexpr HandlerId key_request = 1;
/// The notification of a write with completion data, which is a `WriteData`.
constexpr HandlerId write_data = 1;

struct WriteData {
  std::uint64_t data;
  std::uint64_t size;
};

constexpr std::size_t bounce_buffer_count = 256;
// MPICH registers the buffer of each long message, and nothing tells a peer when it has finished.
constexpr std::size_t most_cached_keys = 1024;

template <class Value>
Bytes wire_bytes(const Value& value) {
  return std::as_bytes(std::span(&value, 1));
}

template <class Value>
Value from_wire(Bytes bytes) {
  Value value{};
  std::memcpy(&value, bytes.data(), std::min(bytes.size(), sizeof value));
  return value;
}

}  // namespace

Rma::Rma(Domain& domain, Node& node, const Worker& worker, Peers& peers, Completions& completions)
    : domain_(&domain), node_(node), peers_(peers) {
  worker.on_call(key_request, [this](const Message& request, Responder responder) {
    on_key_request(request.payload(), responder);
  });
  worker.on_message(write_data, [&completions](const Message& message) {
    const auto [data, size] = from_wire<WriteData>(message.payload());
    completions.succeed({nullptr, FI_RMA | FI_REMOTE_WRITE | FI_COMPLETION},
                        {nullptr, FI_REMOTE_CQ_DATA, size, nullptr, data, 0});
  });
}

void Rma::close() {
  domain_ = nullptr;
  regions_.clear();
}

Result<const Region*> Rma::region_of(const MemoryRegion& memory) {
  if (const auto known = regions_.find(memory.key); known != regions_.end()) {
    return &known->second;
  }
  return node_.register_memory(memory.bytes, memory.rights).transform([&](Region region) {
    return &std::as_const(regions_.emplace(memory.key, std::move(region)).first->second);
  });
}

void Rma::on_key_request(Bytes request, Responder& responder) {
  const auto key = from_wire<std::uint64_t>(request);
  const Result<const Region*> region =
      domain_ != nullptr && domain_->regions.contains(key)
          ? region_of(*domain_->regions.at(key))
          : Error(Errc::bad_key, "the target has no region with this key; it may have closed it");
  // An answer fails only if its caller has gone.
  if (region) {
    const Key found = (*region)->key();
    std::ignore = responder.reply(found.encoded());
  } else {
    std::ignore = responder.fail(0, region.error().detail());
  }
}

Result<const Key*> Rma::key_of(Peer& peer, std::uint64_t key) {
  if (peer.loss) {
    return *peer.loss;
  }
  if (peer.is_moving) {
    return Error(Errc::try_again);  // An atomic could overtake an earlier one.
  }
  if (const auto known = peer.keys.find(key); known != peer.keys.end()) {
    if (known->second) {
      return &*known->second;
    }
    const Error error = known->second.error();
    if (known->second.failed()) {
      peer.keys.erase(known);
    }
    return error;
  }
  const auto on_reply = [&peer, key](const Result<Message>& reply) {
    Result<Key> answer = reply ? Key::decode(reply->payload()) : reply.error();
    if (!answer && answer.error().code() == Errc::application) {
      answer = Error(Errc::bad_key, std::string(answer.error().detail()));
    }
    peer.keys.insert_or_assign(key, std::move(answer));
  };
  if (const auto asked = peer.session().call(key_request, wire_bytes(key), on_reply); !asked) {
    return asked.error();
  }
  if (peer.keys.size() >= most_cached_keys) {
    peer.keys.clear();
  }
  peer.keys.emplace(key, Error(Errc::try_again));
  return Error(Errc::try_again);
}

ssize_t Rma::start(const Transfer& transfer) {
  const Operation operation = transfer.operation;
  const bool writes = operation.has(FI_WRITE);
  if (writes && operation.has(FI_INJECT) && transfer.buffer.size() > inject_size) {
    return -FI_EMSGSIZE;
  }
  Peer* const peer = peers_.reach(transfer.target.peer);
  if (peer == nullptr) {
    return -FI_EINVAL;
  }
  const Result<const Key*> key = key_of(*peer, transfer.target.key);
  Result<Local> local = key ? place(transfer) : key.error();
  if (!local) {
    return peers_.refuse(*peer, operation, local.error());
  }
  const Range range{local->region, local->offset, *key, transfer.target.offset,
                    transfer.buffer.size()};
  TransferOptions options{
      .on_done = [this, peer, transfer, held = std::move(*local)](const Status& status) {
        peers_.end(*peer, transfer.operation, finish(transfer, held, status));
      }};
  const WriteData data{transfer.data % has_data_bit, range.size};
  if (writes && operation.has(FI_REMOTE_CQ_DATA)) {
    options.notify = {write_data, wire_bytes(data)};
  }
  const Result<OperationId> started = writes ? peer->session().put(range, std::move(options))
                                             : peer->session().get(range, std::move(options));
  if (!started) {
    const Local unused{range.local, range.local_offset};
    return peers_.refuse(*peer, operation, finish(transfer, unused, started.error()).error());
  }
  return 0;
}

Result<Rma::Local> Rma::place(const Transfer& transfer) {
  const MutableBytes buffer = transfer.buffer;
  if (transfer.descriptor != nullptr && !transfer.operation.has(FI_INJECT)) {
    const MemoryRegion& memory = MemoryRegion::of(transfer.descriptor);
    const auto offset = static_cast<std::size_t>(buffer.data() - memory.bytes.data());
    return region_of(memory).transform(
        [offset](const Region* region) { return Local{region, offset}; });
  }
  if (buffer.size() <= inject_size) {
    return bounce(transfer);
  }
  return node_.register_memory(buffer, Rights::none).transform([](Region region) {
    auto own = std::make_unique<Region>(std::move(region));
    return Local{own.get(), 0, std::move(own)};
  });
}

/// Copying a short buffer costs less than registering it.
Result<Rma::Local> Rma::bounce(const Transfer& transfer) {
  if (!bounce_buffers_) {
    Result<Region> made = node_.allocate(bounce_buffer_count * inject_size, Rights::none);
    if (!made) {
      return made.error();
    }
    bounce_buffers_ = std::move(*made);
    for (std::size_t index = 0; index < bounce_buffer_count; ++index) {
      free_bounce_buffers_.push_back(index * inject_size);
    }
  }
  if (free_bounce_buffers_.empty()) {
    return Error(Errc::try_again);
  }
  const std::size_t offset = free_bounce_buffers_.back();
  if (transfer.operation.has(FI_WRITE)) {
    const Status copied = copy_memory(bounce_buffers_.bytes().subspan(offset), transfer.buffer);
    if (!copied) {
      return copied.error();
    }
  }
  free_bounce_buffers_.pop_back();
  return Local{&bounce_buffers_, offset};
}

Status Rma::finish(const Transfer& transfer, const Local& local, const Status& status) {
  if (local.region != &bounce_buffers_) {
    return status;
  }
  free_bounce_buffers_.push_back(local.offset);
  const Bytes bounced = bounce_buffers_.bytes().subspan(local.offset, transfer.buffer.size());
  return status && transfer.operation.has(FI_READ) ? copy_memory(transfer.buffer, bounced) : status;
}

}  // namespace railyard::ofi
