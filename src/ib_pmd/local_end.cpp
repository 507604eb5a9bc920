#include "ib_pmd/local_end.hpp"

namespace railyard::ib {

ibv_mtu LocalEnd::mtu() const {
  // On RoCE it follows the interface's, and no event tells of that.
  const auto port = device->port(port_number);
  return port ? std::min(settings.mtu, port->active_mtu) : settings.mtu;
}

Result<pmd::Admission> LocalEnd::admit(pmd::Rail& rail, Bytes ticket) {
  auto kept = unused_admissions.extract(std::string(as_text(ticket)));
  return kept ? std::move(kept.mapped().admission) : context.admit(rail, ticket);
}

void LocalEnd::keep_admission(const Buffer& ticket, pmd::Admission admission) {
  const std::string key(as_text(ticket));
  auto expiry =
      context.loop.after(context.connect_timeout, [this, key] { unused_admissions.erase(key); });
  unused_admissions.insert_or_assign(key, UnusedAdmission{std::move(admission), std::move(expiry)});
}

}  // namespace railyard::ib
