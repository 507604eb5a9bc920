#include "shm_pmd/copies.hpp"

#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

#include "base/codec.hpp"
#include "base/units.hpp"

namespace railyard::shm {
namespace {

// Files that have arrived and are not imported yet. Further ones are dropped, and their memory is
// reached through frames.
constexpr std::size_t max_waiting_files = 128;

enum class Kind : std::uint8_t {
  none,
  ordinary,  ///< the address is the owner's
  file,      ///< the address is the serial number of a descriptor
  mapped,    ///< the address is ours; only `import` makes these
};

/// The meaning of `RemoteMemory::key`.
struct Key {
  static constexpr std::uint64_t max_generation = UINT64_MAX >> 10U;

  Kind kind;
  Rights rights;
  unsigned group;
  std::uint64_t generation;

  static Key decode(std::uint64_t bits) {
    return {static_cast<Kind>(bits & 3U), static_cast<Rights>((bits >> 2U) & 3U),
            static_cast<unsigned>((bits >> 4U) & 63U), bits >> 10U};
  }
  [[nodiscard]] std::uint64_t encode() const {
    return static_cast<std::uint64_t>(kind) | (static_cast<std::uint64_t>(rights) << 2U) |
           (std::uint64_t{group} << 4U) | (generation << 10U);
  }
  [[nodiscard]] bool allows(Rights right) const {
    return (static_cast<unsigned>(rights) & static_cast<unsigned>(right)) != 0;
  }
  [[nodiscard]] pmd::RemoteMemory at(std::uint64_t address) const {
    return {address, encode(), static_cast<std::uint64_t>(rights)};
  }
};

static_assert(pmd::exposure_groups == 64 && Gate::fenced_bit > Key::max_generation);

bool is_ordinary(const pmd::Copy& copy) {
  return Key::decode(copy.remote_key).kind == Kind::ordinary;
}

void* pointer_to(std::uint64_t address) { return reinterpret_cast<void*>(address); }
std::uint64_t address_of(Bytes bytes) { return reinterpret_cast<std::uintptr_t>(bytes.data()); }

/// Copies a page with streaming stores. It prefetches the `next` page meanwhile, since the
/// processor's own prefetcher stops at each page's end.
void stream_page(std::byte* to, const std::byte* from, std::size_t size, const std::byte* next) {
  std::size_t done = std::min(size, (0 - reinterpret_cast<std::uintptr_t>(to)) % cache_line);
  std::memcpy(to, from, done);
  for (; size - done >= cache_line; done += cache_line) {
    __builtin_prefetch(pointer_to(reinterpret_cast<std::uintptr_t>(next) + done), 0, 2);
    stream_line(to + done, from + done);
  }
  std::memcpy(to + done, from + done, size - done);
}

/// Makes the copies to or from mapped memory, as `right` says, and skips the others.
void copy_mapped(std::span<const pmd::Copy> copies, Rights right, bool cold) {
  constexpr std::size_t longest_page = 32 * kib;
  const auto ends_of = [right](const pmd::Copy& copy) {
    auto* const remote = static_cast<std::byte*>(pointer_to(copy.remote));
    return right == Rights::read ? std::pair(copy.local, remote) : std::pair(remote, copy.local);
  };
  for (const pmd::Copy& copy : copies) {
    const auto [to, from] = ends_of(copy);
    if (is_ordinary(copy)) {
      continue;
    }
    if (cold && copy.size <= longest_page && &copy != &copies.back()) {
      stream_page(to, from, copy.size, ends_of(*(&copy + 1)).second);
    } else {
      std::memcpy(to, from, copy.size);
    }
  }
  if (cold) {
    full_barrier();
  }
}

}  // namespace

Copier::Copier(const Gate& gate, const Channel& channel, Attachment attachment)
    : ours_(gate.ours()),
      theirs_(gate.theirs()),
      channel_(channel),
      attachment_(std::move(attachment)),
      attaches_(attachment_.own_word && attachment_.peer_token.address != 0) {
  attaches_ = read_attached({});
  ours_.attaches.store(attaches_ ? 1 : 0, std::memory_order_relaxed);
}

std::optional<pmd::RemoteMemory> Copier::expose(const pmd::LocalMemory& memory) {
  Key key{Kind::file, memory.rights, memory.group,
          ours_.generations[memory.group].load(std::memory_order_relaxed)};
  if (key.generation > Key::max_generation) {
    return {};
  }
  if (memory.shared_file >= 0) {
    const std::uint64_t serial = ++files_sent_;
    if (!send_packet(channel_.socket, bytes_of(serial), std::span(&memory.shared_file, 1))) {
      return {};
    }
    return key.at(serial);
  }
  if (!key.allows(Rights::read) || theirs_.attaches.load(std::memory_order_relaxed) == 0) {
    return {};
  }
  key.kind = Kind::ordinary;
  key.rights = Rights::read;
  return key.at(address_of(memory.bytes));
}

bool Copier::needs_file(const pmd::RemoteMemory& memory) {
  return Key::decode(memory.key).kind == Kind::file;
}

void Copier::keep_file(Packet packet) {
  if (packet.bytes.size() == sizeof(std::uint64_t) && files_.size() < max_waiting_files) {
    files_.push_back({load<std::uint64_t>(packet.bytes.data()), std::move(packet.files[0])});
  }
}

Fd Copier::take_file(std::uint64_t serial) {
  Fd found;
  for (; !files_.empty() && files_.front().serial <= serial; files_.erase(files_.begin())) {
    if (files_.front().serial == serial) {
      found = std::move(files_.front().fd);
    }
  }
  return found;
}

std::optional<pmd::Import> Copier::import(const pmd::RemoteMemory& memory, std::size_t size) {
  Key key = Key::decode(memory.key);
  if (key.kind == Kind::ordinary && key.rights == Rights::read) {
    return pmd::Import{key.at(memory.address), {}};
  }
  if (key.kind != Kind::file) {
    return {};
  }
  auto mapping = Mapping::of(take_file(memory.address), size, key.allows(Rights::write));
  if (!mapping) {
    return {};
  }
  key.kind = Kind::mapped;
  return pmd::Import{key.at(address_of(mapping->bytes())),
                     std::make_shared<Mapping>(std::move(*mapping))};
}

pmd::MappedMemory Copier::mapping_of(const pmd::Import& import) const {
  const Key key = Key::decode(import.memory.key);
  return {key.kind == Kind::mapped ? static_cast<std::byte*>(pointer_to(import.memory.address))
                                   : nullptr,
          &theirs_.generations[key.group], key.generation};
}

bool Copier::exposed(std::span<const pmd::Copy> copies, Rights right) const {
  return std::ranges::all_of(copies, [&](const pmd::Copy& copy) {
    const Key key = Key::decode(copy.remote_key);
    return (key.kind == Kind::mapped || (key.kind == Kind::ordinary && right == Rights::read)) &&
           key.allows(right) && stands(copy.remote_key);
  });
}

std::uint64_t Copier::stamp(unsigned group) const {
  // Encoding drops the fenced bit, so a fenced lane's stamp never stands.
  return Key{Kind::none, Rights::none, group, ours_.generations[group].load()}.encode();
}

bool Copier::stands(std::uint64_t stamp) const {
  const Key key = Key::decode(stamp);
  return theirs_.generations[key.group].load(std::memory_order_acquire) == key.generation;
}

pmd::CopyState Copier::read(std::span<const pmd::Copy> copies) {
  const bool cold = std::exchange(cold_, false);
  const bool lent =
      !copies.empty() && Key::decode(copies.front().remote_key).group == pmd::lent_buffers_group;
  if (lent) {
    ours_.reading.store(Reading::under_way, std::memory_order_relaxed);
    // Pairs with Gate::withdraw: we see the new generation, or the owner sees us reading.
    full_barrier();
  }
  const bool began = exposed(copies, Rights::read);
  const bool copied = began && (std::ranges::none_of(copies, is_ordinary) || read_attached(copies));
  if (copied) {
    copy_mapped(copies, Rights::read, cold);
  }
  // Pairs with Gate::withdraw: if we read anything written after it, we see the new generation.
  read_barrier();
  const bool stands = exposed(copies, Rights::read);
  // Whatever the owner has written there since it took the memory back was never meant for us.
  const bool late = lent ? ours_.reading.exchange(Reading::none) == Reading::disowned : !stands;
  if (began && late) [[unlikely]] {
    for (const pmd::Copy& copy : copies) {
      std::memset(copy.local, 0, copy.size);
    }
  }
  return copied && stands && !late ? pmd::CopyState::done : pmd::CopyState::refused;
}

pmd::CopyState Copier::write(std::span<const pmd::Copy> copies) {
  const bool cold = std::exchange(cold_, false);
  if (!exposed(copies, Rights::write)) {
    return pmd::CopyState::refused;
  }
  copy_mapped(copies, Rights::write, cold);
  // Pairs with Gate::withdraw: if we see the old generation, the owner sees all that we wrote.
  full_barrier();
  return exposed(copies, Rights::write) ? pmd::CopyState::done : pmd::CopyState::refused;
}

/// Reads the ordinary ones among `copies`, and then the peer's token, in one system call.
bool Copier::read_attached(std::span<const pmd::Copy> copies) {
  if (!attaches_ || copies.size() > pmd::max_copies) {
    return false;
  }
  std::array<iovec, pmd::max_copies + 1> local;
  std::array<iovec, pmd::max_copies + 1> remote;
  std::size_t count = 0;
  std::size_t total = 0;
  const auto add = [&](void* to, std::uint64_t from, std::size_t size) {
    local[count] = {to, size};
    remote[count++] = {pointer_to(from), size};
    total += size;
  };
  for (const pmd::Copy& copy : copies) {
    if (is_ordinary(copy)) {
      add(copy.local, copy.remote, copy.size);
    }
  }
  std::uint64_t word = 0;
  add(&word, attachment_.peer_token.address, sizeof word);

  const ssize_t moved =
      ::process_vm_readv(attachment_.peer, local.data(), count, remote.data(), count, 0);
  if (moved < 0 && errno != EFAULT && errno != ENOMEM) {
    // The error is not about this batch: attach is forbidden, or the peer has gone.
    attaches_ = false;
    ours_.attaches.store(0, std::memory_order_relaxed);
  }
  return moved == static_cast<ssize_t>(total) && word == attachment_.peer_token.value;
}

}  // namespace railyard::shm
