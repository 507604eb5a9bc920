#pragma once

// POSIX access ACLs are not copied, so a copy's mode alone must allow no more than the source did.

#include "files/disk.hpp"

namespace railyard::files {

/// The part of `mode` that gives nobody more than `file` does with its ACL.
Result<mode_t> mode_without_acl(const Fd& file, mode_t mode, std::string_view label);
/// A new file inherits an ACL from its directory's default, and its mode would bring that to life.
Status remove_acl(const Fd& file, std::string_view label);

}  // namespace railyard::files
