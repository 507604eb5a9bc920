#include "files/acl.hpp"

#include <endian.h>
#include <linux/limits.h>
#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>
#include <sys/xattr.h>

#include <array>

namespace railyard::files {
namespace {

constexpr const char* access_acl = "system.posix_acl_access";
constexpr unsigned group_shift = 3;

bool means_no_acl(int number) { return number == ENODATA || number == EOPNOTSUPP; }

}  // namespace

Result<mode_t> mode_without_acl(const Fd& file, mode_t mode, std::string_view label) {
  // Few files have one, and the kernel clears as much memory as it is offered.
  std::array<std::byte, XATTR_SIZE_MAX> acl;
  ssize_t size = ::fgetxattr(file.get(), access_acl, nullptr, 0);
  size = size > 0 ? ::fgetxattr(file.get(), access_acl, acl.data(), acl.size()) : size;
  if (size < 0) {
    return means_no_acl(errno) ? Result<mode_t>(mode) : cannot("read the ACL of", label);
  }
  // With an ACL, the group bits of a mode are its mask. Without it, a named user falls into the
  // group or among the others, and a member of a named group among the others.
  const mode_t mask = (mode & S_IRWXG) >> group_shift;
  mode_t group = mask;
  mode_t others = mode & S_IRWXO;
  Decoder decoder(Bytes(acl).first(static_cast<std::size_t>(size)));
  decoder.get<posix_acl_xattr_header>();
  while (decoder.rest().size() >= sizeof(posix_acl_xattr_entry)) {
    const auto entry = decoder.get<posix_acl_xattr_entry>();
    const unsigned tag = le16toh(entry.e_tag);
    const mode_t allowed = le16toh(entry.e_perm) & mask;
    if (tag == ACL_USER || tag == ACL_GROUP_OBJ) {
      group &= allowed;
    }
    if (tag == ACL_USER || tag == ACL_GROUP) {
      others &= allowed;
    }
  }
  return (mode & ~mode_t{S_IRWXG | S_IRWXO}) | group << group_shift | others;
}

Status remove_acl(const Fd& file, std::string_view label) {
  // EPERM: only the owner may, and then the mode cannot be set either.
  return ::fremovexattr(file.get(), access_acl) == 0 || means_no_acl(errno) || errno == EPERM
             ? Status()
             : cannot("remove the ACL of", label);
}

}  // namespace railyard::files
