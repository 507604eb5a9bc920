#include "files/packet.hpp"

#include <xxhash.h>
#ifdef RAILYARD_XXHASH_DISPATCHES
#include <xxh_x86dispatch.h>  // the same function, with the widest vectors that the CPU has
#endif

#include "files/protocol.hpp"

namespace railyard::files {

Checksum checksum(Bytes bytes) {
  // The library's first call chooses its implementation, and takes no lock to do so.
  [[maybe_unused]] static const XXH128_hash_t first = XXH3_128bits("", 0);
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return {hash.low64, hash.high64};
}

Result<Packet> retain(const Message& message) {
  auto payload = message.payload().size() <= max_packet_size ? message.retain()
                                                             : apps::malformed("size of a packet");
  if (!payload) {
    return payload.error();
  }
  auto owner = std::make_shared<Payload>(std::move(*payload));
  return Packet{owner->bytes(), owner};
}

Packet seal(Bytes body) {
  auto buffer = std::make_shared<Buffer>(sizeof(Checksum) + body.size());
  copy_bytes(buffer->data() + sizeof(Checksum), body);
  return seal_in_place(std::move(buffer), body.size());
}

Packet seal_in_place(std::shared_ptr<Buffer> buffer, std::size_t size) {
  const Bytes bytes = Bytes(*buffer).first(sizeof(Checksum) + size);
  store(buffer->data(), checksum(bytes.subspan(sizeof(Checksum))));
  return {bytes, std::move(buffer)};
}

Result<Bytes> unseal(Bytes packet) {
  Decoder decoder(packet);
  const auto expected = decoder.get<Checksum>();
  if (!decoder.ok() || checksum(decoder.rest()) != expected) {
    return fail(Errc::protocol,
                "a checksum does not match, so data was damaged on its way and was not written; "
                "copy again, with --checksums if it recurs");
  }
  return decoder.rest();
}

std::shared_ptr<Buffer> BufferPool::take(std::size_t size) {
  std::unique_ptr<Buffer> buffer;
  if (const std::lock_guard lock(spares_->mutex); spares_->buffers.empty()) {
    buffer = std::make_unique<Buffer>();
  } else {
    buffer = std::move(spares_->buffers.back());
    spares_->buffers.pop_back();
  }
  if (buffer->size() < size) {
    *buffer = Buffer(size);
  }
  return {buffer.release(), [spares = spares_](Buffer* used) {
            const std::lock_guard lock(spares->mutex);
            spares->buffers.emplace_back(used);
          }};
}

}  // namespace railyard::files
