#include "address.hpp"

#include <netdb.h>

#include <algorithm>
#include <array>
#include <cstring>

#include <rdma/fabric.h>

namespace railyard::ofi {

std::optional<Address> Address::from(const void* socket_address, std::size_t size) {
  Address address(AF_UNSPEC);
  if (socket_address == nullptr || size < sizeof(sockaddr_in)) {
    return std::nullopt;
  }
  std::memcpy(&address.storage_, socket_address, sizeof(sa_family_t));
  if ((address.family() != AF_INET && address.family() != AF_INET6) ||
      size < address.bytes().size()) {
    return std::nullopt;
  }
  std::memcpy(&address.storage_, socket_address, address.bytes().size());
  return address;
}

std::optional<Address> Address::resolve(const char* host, const char* service, int family,
                                        bool is_source) {
  addrinfo hints{};
  hints.ai_flags = is_source ? AI_PASSIVE : 0;
  hints.ai_family = family;
  addrinfo* found = nullptr;
  if (::getaddrinfo(host, service, &hints, &found) != 0) {
    return std::nullopt;
  }
  const std::optional<Address> address = from(found->ai_addr, found->ai_addrlen);
  ::freeaddrinfo(found);
  return address;
}

std::optional<Address> Address::parse(std::string_view text, int family) {
  const std::size_t colon = text.rfind(':');
  std::string host(text.substr(0, colon));
  std::erase_if(host, [](char each) { return each == '[' || each == ']'; });
  return resolve(host.c_str(), std::string(text.substr(colon + 1)).c_str(), family, false);
}

int Address::family_of(std::uint32_t format) {
  switch (format) {
    case FI_FORMAT_UNSPEC:
    case FI_SOCKADDR:
      return AF_UNSPEC;
    case FI_SOCKADDR_IN:
      return AF_INET;
    case FI_SOCKADDR_IN6:
      return AF_INET6;
    default:
      return -1;
  }
}

std::uint32_t Address::format() const {
  return family() == AF_INET ? FI_SOCKADDR_IN : FI_SOCKADDR_IN6;
}

bool Address::has_host() const {
  const Bytes host = family() == AF_INET
                         ? bytes().subspan(offsetof(sockaddr_in, sin_addr), sizeof(in_addr))
                         : bytes().subspan(offsetof(sockaddr_in6, sin6_addr), sizeof(in6_addr));
  return std::ranges::any_of(host, [](std::byte each) { return each != std::byte{}; });
}

Bytes Address::bytes() const {
  return std::as_bytes(std::span(&storage_, 1))
      .first(family() == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6));
}

std::string Address::text() const {
  std::array<char, NI_MAXHOST> digits{};
  ::getnameinfo(reinterpret_cast<const sockaddr*>(&storage_), sizeof storage_, digits.data(),
                digits.size(), nullptr, 0, NI_NUMERICHOST);
  const std::string host = digits.data();
  return (family() == AF_INET ? host : '[' + host + ']') + ':' +
         std::to_string(ntohs(storage_.sin6_port));
}

bool Address::copy_to(void* buffer, std::size_t& size) const {
  const bool fits = size >= bytes().size();
  std::copy_n(bytes().begin(), std::min(size, bytes().size()), static_cast<std::byte*>(buffer));
  size = bytes().size();
  return fits;
}

}  // namespace railyard::ofi
