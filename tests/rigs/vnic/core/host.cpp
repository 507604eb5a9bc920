#include "core/host.hpp"

#include <fcntl.h>

namespace vnic {
namespace {

constexpr off_t table_size = off_t{1} << 20;

off_t table_of(std::uint32_t device, Resource resource) {
  return (off_t{device} * 256 + static_cast<off_t>(resource)) * table_size;
}

constexpr off_t share_size = off_t{most_pages} + 1;
constexpr off_t shares_per_device = off_t{1} << 21;

off_t share_of(std::uint32_t device, std::uint32_t process) {
  return (((1 + off_t{device}) * shares_per_device) + process % shares_per_device) * share_size;
}

struct flock byte_range(short type, off_t begin, off_t length) {
  return {.l_type = type, .l_whence = SEEK_SET, .l_start = begin, .l_len = length, .l_pid = 0};
}

Fd open_shared(const std::filesystem::path& path) {
  return Fd(open(path.c_str(), O_RDWR | O_CLOEXEC), path);
}

}  // namespace

// Link-local, with the EUI-64 of the locally administered MAC address 02:76:HH:HH:DD:DD.
Gid Place::gid() const {
  const auto high = [](std::uint16_t value) { return static_cast<std::uint8_t>(value >> 8); };
  const auto low = [](std::uint16_t value) { return static_cast<std::uint8_t>(value); };
  return {0xfe,      0x80,         0,          0, 0, 0, 0, 0, 0x00, 0x76, high(host), 0xff, 0xfe,
          low(host), high(device), low(device)};
}

std::optional<Place> Place::of(const Gid& gid) {
  const Place place{.host = static_cast<std::uint16_t>(gid[10] << 8 | gid[13]),
                    .device = static_cast<std::uint16_t>(gid[14] << 8 | gid[15])};
  return place.gid() == gid ? std::optional(place) : std::nullopt;
}

std::uint16_t Place::lid() const {
  return static_cast<std::uint16_t>((1 + host * max_ib_devices + device) << lmc);
}

std::optional<Place> Place::of_lid(std::uint16_t lid) {
  const std::uint32_t port = (std::uint32_t{lid} >> lmc) - 1;
  if (port >= max_ib_hosts * max_ib_devices) {
    return std::nullopt;
  }
  return Place{static_cast<std::uint16_t>(port / max_ib_devices),
               static_cast<std::uint16_t>(port % max_ib_devices)};
}

std::uint32_t Place::ip() const {
  return 10U << 24 | (64U + device) << 16 | (host / 250U) << 8 | (host % 250U + 1);
}

std::optional<Place> Place::of_ip(std::uint32_t ip) {
  const Place place{.host = static_cast<std::uint16_t>((ip >> 8 & 0xff) * 250 + (ip & 0xff) - 1),
                    .device = static_cast<std::uint16_t>((ip >> 16 & 0xff) - 64)};
  return place.device < max_ib_devices && place.ip() == ip ? std::optional(place) : std::nullopt;
}

std::uint32_t Hardware::part() const {
  if (model == Model::mlx5) {
    return virtual_function ? 0x1018 : 0x1017;  // ConnectX-5
  }
  return generation == Generation::write ? 0xefa1 : 0xefa0;
}

void raise_to(Counter& peak, std::uint64_t value) {
  for (std::uint64_t seen = peak; seen < value && !peak.compare_exchange_weak(seen, value);) {
  }
}

std::filesystem::path Host::folder(const std::filesystem::path& fabric, std::uint32_t number) {
  return fabric / ("host" + std::to_string(number));
}

Host::Host(const std::filesystem::path& folder)
    : file_(open_shared(folder / "state").get(), 0, sizeof(HostState)) {
  if (std::filesystem::file_size(folder / "state") != sizeof(HostState)) {
    die(folder.string() + " was made by another version of the model; use a new fabric");
  }
}

Claims::Claims(const std::filesystem::path& host_folder)
    : file_(open_shared(host_folder / "claims")) {}

std::optional<Claims::Claim> Claims::take(std::uint32_t device, Resource resource,
                                          std::uint32_t limit) {
  const auto& own = own_[table_of(device, resource)];
  for (std::uint32_t number = 0; number < limit; ++number) {
    if (number < own.size() && own[number]) {
      continue;
    }
    if (auto claim = take_number(device, resource, number)) {
      return claim;
    }
  }
  return std::nullopt;
}

std::optional<Claims::Claim> Claims::take_number(std::uint32_t device, Resource resource,
                                                 std::uint32_t number) {
  const off_t table = table_of(device, resource);
  auto& own = own_[table];
  own.resize(std::max<std::size_t>(own.size(), number + 1));
  auto lock = byte_range(F_WRLCK, table + number, 1);
  if (own[number] || fcntl(file_.get(), F_SETLK, &lock) != 0) {
    return std::nullopt;
  }
  own[number] = true;
  return Claim(*this, table, number);
}

Claims::Claim::~Claim() {
  if (claims_) {
    auto lock = byte_range(F_UNLCK, table_ + number_, 1);
    fcntl(claims_->file_.get(), F_SETLK, &lock);
    claims_->own_[table_][number_] = false;
  }
}

std::uint64_t Claims::held_by_others(std::uint32_t device, Resource resource) const {
  const off_t table = table_of(device, resource);
  return locked_between(table, table + table_size);
}

Claims::Pages::Pages(Claims& claims, off_t share, std::uint64_t count)
    : claims_(&claims), share_(share), count_(static_cast<off_t>(count)) {
  auto lock = byte_range(F_WRLCK, share_, claims_->own_pages_[share_] += count_);
  fcntl(claims_->file_.get(), F_SETLK, &lock);
}

Claims::Pages::~Pages() {
  if (count_ > 0) {
    auto lock = byte_range(F_UNLCK, share_ + (claims_->own_pages_[share_] -= count_), count_);
    fcntl(claims_->file_.get(), F_SETLK, &lock);
  }
}

// They are taken before the others' are counted, so two processes cannot both take the last.
std::optional<Claims::Pages> Claims::take_pages(std::uint32_t device, std::uint32_t process,
                                                std::uint64_t count, std::uint32_t limit) {
  const off_t share = share_of(device, process);
  const std::uint64_t own = static_cast<std::uint64_t>(own_pages_[share]) + count;
  if (own > limit) {
    return std::nullopt;
  }
  Pages pages(*this, share, count);
  if (own + pages_of_others(device) > limit) {
    return std::nullopt;
  }
  return pages;
}

std::uint64_t Claims::pages_of_others(std::uint32_t device) const {
  return locked_between(share_of(device, 0), share_of(device + 1, 0));
}

// The kernel names any one lock in a range, not the first.
std::uint64_t Claims::locked_between(off_t begin, off_t end) const {
  auto lock = byte_range(F_WRLCK, begin, end - begin);
  if (begin >= end || fcntl(file_.get(), F_GETLK, &lock) < 0 || lock.l_type == F_UNLCK) {
    return 0;
  }
  const off_t first = std::max(begin, lock.l_start);
  const off_t last = std::min(end, lock.l_start + lock.l_len);
  return locked_between(begin, first) + static_cast<std::uint64_t>(last - first) +
         locked_between(last, end);
}

}  // namespace vnic
