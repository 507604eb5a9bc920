#pragma once

#include <netinet/in.h>

#include <cstdint>
#include <optional>
#include <string>

#include <railyard/types.hpp>

namespace railyard::ofi {

/// An endpoint's name: the IPv4 or IPv6 socket address at which its node listens for discovery.
class Address {
 public:
  /// The wildcard address of a family, with port 0.
  explicit Address(int family) { storage_.sin6_family = static_cast<sa_family_t>(family); }
  /// Copies a `sockaddr_in` or `sockaddr_in6` that has at most `size` bytes.
  static std::optional<Address> from(const void* socket_address, std::size_t size);
  /// Calls `getaddrinfo`. With no host, a source is the wildcard and a destination is loopback.
  static std::optional<Address> resolve(const char* host, const char* service, int family,
                                        bool is_source);
  /// Reads `HOST:PORT`, with IPv6 in brackets.
  static std::optional<Address> parse(std::string_view text, int family);

  /// The family of one of libfabric's formats: `AF_UNSPEC` if both suit it, and -1 if neither does.
  static int family_of(std::uint32_t format);

  [[nodiscard]] int family() const { return storage_.sin6_family; }
  [[nodiscard]] std::uint32_t format() const;
  [[nodiscard]] bool has_host() const;
  [[nodiscard]] bool has_port() const { return storage_.sin6_port != 0; }
  [[nodiscard]] Bytes bytes() const;
  /// As `parse` and Railyard read it.
  [[nodiscard]] std::string text() const;

  /// Copies as much as fits in `size` bytes, and sets that to the whole size. False if it was cut.
  bool copy_to(void* buffer, std::size_t& size) const;

 private:
  /// A `sockaddr_in` fits in it, and has its family and port in the same places.
  sockaddr_in6 storage_{};
};

}  // namespace railyard::ofi
