#include "errors.hpp"

#include <cstdio>

namespace railyard::ofi {

int errno_of(const Error& error) {
  switch (error.code()) {
    case Errc::try_again:
      return FI_EAGAIN;
    case Errc::invalid_argument:
    case Errc::bad_config:
      return FI_EINVAL;
    case Errc::too_large:
      return FI_EMSGSIZE;
    case Errc::no_device:
      return FI_ENODEV;
    case Errc::in_use:
      return FI_EADDRINUSE;
    case Errc::no_memory:
      return FI_ENOMEM;
    case Errc::unreachable:
    case Errc::peer_lost:
      return FI_EHOSTUNREACH;
    case Errc::auth_failed:
    case Errc::incompatible:
    case Errc::peer_limit:
    case Errc::rejected:
      return FI_ECONNREFUSED;
    case Errc::peer_restarted:
    case Errc::closed:
    case Errc::shut_down:
      return FI_ECONNRESET;
    case Errc::timed_out:
      return FI_ETIMEDOUT;
    case Errc::cancelled:
      return FI_ECANCELED;
    case Errc::bad_key:
    case Errc::stale_key:
      return FI_EKEYREJECTED;
    case Errc::out_of_range:
    case Errc::access_denied:
      return FI_EACCES;
    case Errc::mapping_failed:
      return FI_EFAULT;
    case Errc::truncated:
      return FI_ETRUNC;
    default:
      return FI_EIO;
  }
}

void warn(std::string_view text) noexcept {
  std::fprintf(stderr, "railyard: libfabric: %.*s\n", static_cast<int>(text.size()), text.data());
}

}  // namespace railyard::ofi
