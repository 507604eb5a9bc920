#pragma once

#include <set>

#include "address.hpp"
#include "domain.hpp"

namespace railyard::ofi {

/// A table of endpoints' names. It serves as a map too, since an index is a valid `fi_addr_t`.
class AddressVector : public Object<AddressVector, fid_av> {
 public:
  static int open(Domain& domain, fi_av_attr* attributes, fid_av** result, void* context);

  [[nodiscard]] const Domain& domain() const { return *domain_; }
  /// Null if there is no such entry. It needs the lock.
  [[nodiscard]] const Address* find(fi_addr_t index) const {
    return index < names_.size() && names_[index] ? &*names_[index] : nullptr;
  }

 private:
  AddressVector(Domain& domain, void* context);

  int insert(const void* names, std::size_t count, fi_addr_t* indexes, std::uint64_t flags,
             void* context);
  int insert_service(const char* host, const char* service, fi_addr_t* index, std::uint64_t flags,
                     void* context);
  int remove(const fi_addr_t* indexes, std::size_t count, std::uint64_t flags);
  int look_up(fi_addr_t index, void* name, std::size_t* size);
  fi_addr_t add(const Address& name);

  Use<Domain> domain_;
  std::vector<std::optional<Address>> names_;
  std::set<fi_addr_t> gaps_;  ///< the lowest is used first, as `fi_av` specifies
};

}  // namespace railyard::ofi
