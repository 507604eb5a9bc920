#include "info.hpp"

#include <climits>
#include <cstdlib>
#include <cstring>
#include <memory>

#include <railyard/config.hpp>

#include "address.hpp"
#include "provider.hpp"

namespace railyard::ofi {
namespace {

using InfoPointer = std::unique_ptr<fi_info, decltype([](fi_info* info) { fi_freeinfo(info); })>;

#ifdef RAILYARD_HAS_CUDA
constexpr std::uint64_t device_caps = FI_HMEM;
#else
constexpr std::uint64_t device_caps = 0;
#endif
constexpr std::uint64_t message_caps = FI_MSG | FI_TAGGED;
constexpr std::uint64_t message_directions = FI_SEND | FI_RECV;
constexpr std::uint64_t memory_caps = FI_RMA | FI_ATOMIC;
constexpr std::uint64_t memory_directions = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
constexpr std::uint64_t domain_caps = FI_LOCAL_COMM | FI_REMOTE_COMM;
constexpr std::uint64_t transmit_caps =
    message_caps | memory_caps | device_caps | FI_SEND | FI_READ | FI_WRITE;
constexpr std::uint64_t receive_caps = message_caps | memory_caps | device_caps | FI_RECV |
                                       FI_REMOTE_READ | FI_REMOTE_WRITE | FI_DIRECTED_RECV |
                                       FI_MULTI_RECV;
constexpr std::uint64_t all_caps = transmit_caps | receive_caps | domain_caps;

constexpr std::uint64_t orders = FI_ORDER_SAS | FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW |
                                 FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW;
constexpr int memory_modes = FI_MR_ALLOCATED | FI_MR_PROV_KEY;
/// Alternating bits say that a tag has no fields, and the leading zero that `untagged_bit` is ours.
constexpr std::uint64_t tag_format = 0x5555'5555'5555'5555;
constexpr std::size_t most_objects = 65536;

bool is_subset(std::uint64_t bits, std::uint64_t of) { return (bits & ~of) == 0; }

bool names_us(const char* name) { return name == nullptr || std::strcmp(name, provider_name) == 0; }

/// `fi_freeinfo` frees it.
void* copy_of(Bytes bytes) {
  void* const copy = std::malloc(bytes.size());
  if (copy == nullptr) {
    throw std::bad_alloc();
  }
  return std::memcpy(copy, bytes.data(), bytes.size());
}

char* copy_of_name() {
  return static_cast<char*>(copy_of(as_bytes({provider_name, std::strlen(provider_name) + 1})));
}

/// A capability that changes how others behave, such as `FI_DIRECTED_RECV`, must be asked for.
std::uint64_t caps_for(std::uint64_t wanted) {
  if (wanted == 0) {
    return all_caps;
  }
  std::uint64_t caps = wanted | domain_caps;
  const auto imply = [&caps](std::uint64_t given, std::uint64_t choices) {
    caps |= (caps & given) != 0 && (caps & choices) == 0 ? choices : 0;
  };
  imply(all_caps, message_caps | memory_caps);
  imply(message_caps, message_directions);
  imply(memory_caps, memory_directions);
  imply(FI_MSG, FI_MULTI_RECV);
  return caps;
}

void describe(fi_info& info, std::uint64_t caps) {
  info.caps = caps;
  info.fabric_attr->name = copy_of_name();

  fi_tx_attr& transmit = *info.tx_attr;
  transmit.caps = caps & transmit_caps;
  transmit.msg_order = orders;
  transmit.inject_size = inject_size;
  transmit.size = queue_size;
  transmit.iov_limit = transmit.rma_iov_limit = 1;

  fi_rx_attr& receive = *info.rx_attr;
  receive.caps = caps & receive_caps;
  receive.msg_order = orders;
  receive.size = queue_size;
  receive.iov_limit = 1;

  fi_ep_attr& endpoint = *info.ep_attr;
  endpoint.type = FI_EP_RDM;
  endpoint.protocol = 1U << 31U;  // The top bit marks a provider's own.
  endpoint.protocol_version = 1;
  endpoint.max_msg_size = SSIZE_MAX;
  endpoint.max_order_raw_size = endpoint.max_order_war_size = endpoint.max_order_waw_size =
      sizeof(std::uint64_t);
  endpoint.mem_tag_format = tag_format;
  endpoint.tx_ctx_cnt = endpoint.rx_ctx_cnt = 1;

  fi_domain_attr& domain = *info.domain_attr;
  domain.name = copy_of_name();
  domain.caps = domain_caps;
  domain.threading = FI_THREAD_SAFE;
  domain.control_progress = domain.data_progress = FI_PROGRESS_AUTO;
  domain.resource_mgmt = FI_RM_ENABLED;
  domain.mr_mode = (caps & memory_caps) != 0 ? memory_modes : 0;
  domain.mr_key_size = sizeof(std::uint64_t);
  domain.cq_data_size = sizeof(std::uint32_t);
  domain.cq_cnt = domain.cntr_cnt = domain.mr_cnt = most_objects;
  domain.ep_cnt = domain.tx_ctx_cnt = domain.rx_ctx_cnt = 64;
  domain.max_ep_tx_ctx = domain.max_ep_rx_ctx = domain.mr_iov_limit = 1;
}

// Each of these says whether the offer meets the hints, and makes the choices that those leave.

bool meet(fi_tx_attr& offer, const fi_tx_attr& hints) {
  offer.op_flags = hints.op_flags;
  return is_subset(hints.caps, all_caps) && is_subset(hints.op_flags, transmit_flags) &&
         is_subset(hints.msg_order, orders) && hints.comp_order == 0 &&
         hints.inject_size <= offer.inject_size && hints.size <= offer.size &&
         hints.iov_limit <= offer.iov_limit && hints.rma_iov_limit <= offer.rma_iov_limit;
}

bool meet(fi_rx_attr& offer, const fi_rx_attr& hints) {
  offer.op_flags = hints.op_flags;
  return is_subset(hints.caps, all_caps) && is_subset(hints.op_flags, receive_flags) &&
         is_subset(hints.msg_order, orders) && hints.comp_order == 0 && hints.size <= offer.size &&
         hints.iov_limit <= offer.iov_limit;
}

bool meet(const fi_ep_attr& offer, const fi_ep_attr& hints) {
  return (hints.type == FI_EP_UNSPEC || hints.type == offer.type) &&
         (hints.protocol == FI_PROTO_UNSPEC || hints.protocol == offer.protocol) &&
         hints.protocol_version <= offer.protocol_version &&
         hints.max_msg_size <= offer.max_msg_size &&
         hints.max_order_raw_size <= offer.max_order_raw_size &&
         hints.max_order_war_size <= offer.max_order_war_size &&
         hints.max_order_waw_size <= offer.max_order_waw_size &&
         (hints.mem_tag_format & untagged_bit) == 0 && hints.tx_ctx_cnt <= offer.tx_ctx_cnt &&
         hints.rx_ctx_cnt <= offer.rx_ctx_cnt && hints.auth_key_size == 0;
}

bool meet(fi_domain_attr& offer, const fi_domain_attr& hints) {
  // The offer is the strongest of each, but MPICH insists on getting back what it asked for.
  const auto echo = [&](auto field) {
    offer.*field = hints.*field != 0 ? hints.*field : offer.*field;
  };
  echo(&fi_domain_attr::threading);
  echo(&fi_domain_attr::control_progress);
  echo(&fi_domain_attr::data_progress);
  echo(&fi_domain_attr::av_type);
  return names_us(hints.name) && is_subset(hints.caps, offer.caps) &&
         (offer.mr_mode & ~hints.mr_mode) == 0 && hints.cq_data_size <= offer.cq_data_size &&
         (hints.mr_key_size == 0 || hints.mr_key_size >= offer.mr_key_size) &&
         hints.ep_cnt <= offer.ep_cnt && hints.max_ep_tx_ctx <= offer.max_ep_tx_ctx &&
         hints.max_ep_rx_ctx <= offer.max_ep_rx_ctx && hints.max_ep_stx_ctx == 0 &&
         hints.max_ep_srx_ctx == 0 && hints.mr_iov_limit <= offer.mr_iov_limit &&
         hints.auth_key_size == 0;
}

bool meet(fi_info& offer, const fi_info& hints) {
  const auto part = [&](auto field) {
    return hints.*field == nullptr || meet(*(offer.*field), *(hints.*field));
  };
  return is_subset(hints.caps, all_caps) && part(&fi_info::tx_attr) && part(&fi_info::rx_attr) &&
         part(&fi_info::ep_attr) && part(&fi_info::domain_attr) &&
         (hints.fabric_attr == nullptr || names_us(hints.fabric_attr->name));
}

int family_of_settings() {
  Config config;
  // A mistake in the settings is reported when an endpoint is opened.
  return config.complete() && config.get("listen").starts_with('[') ? AF_INET6 : AF_INET;
}

/// The source is always set. With neither host nor port, it leaves the choice to the settings.
bool add_addresses(fi_info& info, const char* host, const char* service, bool is_source,
                   const fi_info& hints) {
  std::optional<Address> source = Address::from(hints.src_addr, hints.src_addrlen);
  std::optional<Address> destination = Address::from(hints.dest_addr, hints.dest_addrlen);
  int family = Address::family_of(hints.addr_format);
  if (family < 0 || (hints.src_addr != nullptr && !source) ||
      (hints.dest_addr != nullptr && !destination)) {
    return false;
  }
  const bool is_open = family == AF_UNSPEC && !source && !destination;
  if (family == AF_UNSPEC) {
    family = is_open ? family_of_settings() : (source ? source : destination)->family();
  }
  if (host != nullptr || service != nullptr) {
    std::optional<Address>& named = is_source ? source : destination;
    named = Address::resolve(host, service, family, is_source);
    named = !named && is_open ? Address::resolve(host, service, AF_UNSPEC, is_source) : named;
    if (!named) {
      return false;
    }
    family = named->family();
  }
  source = source.value_or(Address(family));
  info.addr_format = source->format();
  info.src_addr = copy_of(source->bytes());
  info.src_addrlen = source->bytes().size();
  if (destination) {
    info.dest_addr = copy_of(destination->bytes());
    info.dest_addrlen = destination->bytes().size();
  }
  return source->family() == family && (!destination || destination->family() == family);
}

}  // namespace

int get_info(std::uint32_t version, const char* host, const char* service, std::uint64_t flags,
             const fi_info* hints, fi_info** result) {
  // Before 1.5, memory modes and error entries had other layouts.
  if (version < FI_VERSION(1, 5)) {
    return -FI_ENODATA;
  }
  const fi_info wanted = hints != nullptr ? *hints : fi_info{};
  InfoPointer info(fi_allocinfo());
  if (!info) {
    return -FI_ENOMEM;
  }
  describe(*info, caps_for(wanted.caps));
  if (!meet(*info, wanted) ||
      !add_addresses(*info, host, service, (flags & FI_SOURCE) != 0, wanted)) {
    return -FI_ENODATA;
  }
  *result = info.release();
  return 0;
}

}  // namespace railyard::ofi
