#include "address_vector.hpp"

#include <cstdio>
#include <mutex>

#include "endpoint.hpp"

namespace railyard::ofi {
namespace {

const char* print_address(fid_av* /*self*/, const void* name, char* buffer, std::size_t* size) {
  const int length = guarded([&] {
    const std::optional<Address> address = Address::from(name, sizeof(sockaddr_in6));
    return std::snprintf(buffer, *size, "%s", address ? address->text().c_str() : "invalid");
  });
  *size = static_cast<std::size_t>(length) + 1;
  return length >= 0 ? buffer : nullptr;
}

}  // namespace

int AddressVector::open(Domain& domain, fi_av_attr* attributes, fid_av** result, void* context) {
  if (attributes->name != nullptr || attributes->rx_ctx_bits != 0 ||
      (attributes->flags & ~FI_SYMMETRIC) != 0) {
    return -FI_ENOSYS;
  }
  attributes->type = attributes->type == FI_AV_UNSPEC ? FI_AV_TABLE : attributes->type;
  *result = (new AddressVector(domain, context))->handle();
  return 0;
}

AddressVector::AddressVector(Domain& domain, void* context)
    : Object(FI_CLASS_AV, context), domain_(domain) {
  static constinit auto table = table_of<fi_ops_av>([](fi_ops_av& ops) {
    ops.insert = thunk<&AddressVector::insert>;
    ops.insertsvc = thunk<&AddressVector::insert_service>;
    ops.remove = thunk<&AddressVector::remove>;
    ops.lookup = thunk<&AddressVector::look_up>;
    ops.straddr = print_address;
    ops.insertsym = unsupported;
    ops.av_set = unsupported;
  });
  handle()->ops = &table;
}

int AddressVector::insert(const void* names, std::size_t count, fi_addr_t* indexes,
                          std::uint64_t flags, void* context) {
  if ((flags & ~(FI_MORE | FI_SYNC_ERR)) != 0) {
    return -FI_EBADFLAGS;
  }
  const std::size_t size = Address(domain_->family).bytes().size();
  const std::lock_guard lock(domain_->progress);
  int inserted = 0;
  for (std::size_t place = 0; place < count; ++place) {
    const auto name = Address::from(static_cast<const std::byte*>(names) + place * size, size);
    const bool is_valid = name && name->family() == domain_->family && name->has_host();
    const fi_addr_t index = is_valid ? add(*name) : FI_ADDR_NOTAVAIL;
    inserted += is_valid ? 1 : 0;
    if (indexes != nullptr) {
      indexes[place] = index;
    }
    if ((flags & FI_SYNC_ERR) != 0) {
      static_cast<int*>(context)[place] = is_valid ? 0 : FI_EADDRNOTAVAIL;
    }
  }
  return inserted;
}

int AddressVector::insert_service(const char* host, const char* service, fi_addr_t* index,
                                  std::uint64_t flags, void* context) {
  const Address name =
      Address::resolve(host, service, domain_->family, false).value_or(Address(domain_->family));
  return insert(name.bytes().data(), 1, index, flags, context);
}

fi_addr_t AddressVector::add(const Address& name) {
  if (gaps_.empty()) {
    names_.emplace_back(name);
    return names_.size() - 1;
  }
  const fi_addr_t index = gaps_.extract(gaps_.begin()).value();
  names_[index] = name;
  return index;
}

int AddressVector::remove(const fi_addr_t* indexes, std::size_t count, std::uint64_t flags) {
  if (flags != 0) {
    return -FI_EBADFLAGS;
  }
  const std::lock_guard lock(domain_->progress);
  int result = 0;
  for (const fi_addr_t index : std::span(indexes, count)) {
    if (find(index) == nullptr) {
      result = -FI_EINVAL;
      continue;
    }
    for (Endpoint* const endpoint : domain_->endpoints) {
      endpoint->peers().on_removed(*this, index);
    }
    gaps_.insert(index);
    names_[index].reset();
  }
  return result;
}

int AddressVector::look_up(fi_addr_t index, void* name, std::size_t* size) {
  const std::lock_guard lock(domain_->progress);
  const Address* const found = find(index);
  if (found == nullptr) {
    return -FI_EINVAL;
  }
  found->copy_to(name, *size);
  return 0;
}

}  // namespace railyard::ofi
