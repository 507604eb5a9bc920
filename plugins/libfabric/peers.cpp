#include "peers.hpp"

namespace railyard::ofi {
namespace {

/// A greeting is this, which has the version of the provider's protocol, and the dialler's name.
constexpr std::string_view greeting_prefix = "libfabric/1 ";

}  // namespace

Peers::Peers(const Worker& worker, const Address& name, Completions& completions)
    : worker_(worker),
      completions_(completions),
      greeting_(std::string(greeting_prefix) + name.text()) {
  worker.on_accept([this](const Session& session, Bytes greeting) {
    return on_accept(session, as_text(greeting));
  });
  worker.on_session([this](const Session& session, SessionEvent event) {
    auto* const peer = static_cast<Peer*>(session.user_data());
    if (peer != nullptr && event == SessionEvent::up) {
      peer->prefers_copies = session.info().driver == "tcp";
    } else if (peer != nullptr && event == SessionEvent::down) {
      on_down(*peer, session);
    }
  });
}

int Peers::bind(AddressVector& addresses) {
  if (addresses_) {
    return -FI_EINVAL;
  }
  addresses_ = Use(addresses);
  return 0;
}

void Peers::on_removed(const AddressVector& addresses, fi_addr_t index) {
  if (&addresses != &*addresses_) {
    return;
  }
  if (const auto known = by_name_.find(addresses.find(index)->text()); known != by_name_.end()) {
    known->second.loss.reset();
  }
  if (index < by_index_.size()) {
    by_index_[index] = nullptr;
  }
}

Peer& Peers::named(std::string_view name) {
  const auto [place, is_new] = by_name_.try_emplace(std::string(name));
  if (is_new) {
    place->second.source = static_cast<std::uint32_t>(by_name_.size());
  }
  return place->second;
}

[[gnu::noinline]] Peer* Peers::dial(fi_addr_t index) {
  const Address* const address = addresses_->find(index);
  if (address == nullptr) {
    return nullptr;
  }
  const std::string name = address->text();
  Peer& peer = named(name);
  by_index_.resize(std::max(by_index_.size(), index + 1));
  by_index_[index] = &peer;
  if (peer.sessions.empty() && !peer.loss) {
    const Status joined =
        worker_.connect(name, {.greeting = as_bytes(greeting_)}).and_then([&](const Session& made) {
          return join(peer, made);
        });
    if (!joined) {
      peer.loss = joined.error();
    }
  }
  return &peer;
}

Status Peers::join(Peer& peer, const Session& session) {
  Status numbered = session.set_source(peer.source);
  if (numbered) {
    session.set_user_data(std::shared_ptr<void>(std::shared_ptr<void>(), &peer));  // Owns nothing.
    peer.sessions.push_back(session);
    peer.loss.reset();
  }
  return numbered;
}

Status Peers::on_accept(const Session& session, std::string_view greeting) {
  if (!greeting.starts_with(greeting_prefix)) {
    return Error(Errc::incompatible,
                 "it is a libfabric endpoint; reach it through the same release of the provider");
  }
  Peer& peer = named(greeting.substr(greeting_prefix.size()));
  // An endpoint may take over the address of one whose end has not been noticed yet.
  const auto is_former = [now = session.info().peer_incarnation](const Session& other) {
    const std::uint64_t then = other.info().peer_incarnation;
    return then != 0 && then != now;
  };
  if (std::erase_if(peer.sessions, is_former) != 0) {
    peer.keys.clear();
    peer.has_unconfirmed = false;
  }
  Status joined = join(peer, session);
  if (joined && peer.sessions.size() == 2 && !peer.is_moving && greeting < greeting_) {
    move_to_second(peer);
  }
  return joined;
}

/// MPI's ranks usually dial each other at once. With a session each way, they would have twice the
/// lanes, and no answer could carry an acknowledgement. So the one with the greater name moves.
void Peers::move_to_second(Peer& peer) {
  const auto is_over = [&peer]() -> Status {
    return peer.is_moving ? Error(Errc::try_again) : Status();
  };
  const auto on_flushed = [this, &peer, former = peer.session(),
                           had_unconfirmed = peer.has_unconfirmed](const Status& status) {
    peer.is_moving = false;
    former.close(no_deadline);  // Its offers wait for their receives.
    if (!status) {
      report_end(status.error(), had_unconfirmed);
    }
  };
  // Later messages queue behind the first of these until the second has ended.
  peer.is_moving = peer.sessions[1].flush(
                       {.on_done = [](const Status& /*status*/) {}, .precondition = is_over}) &&
                   peer.sessions[0].flush({.on_done = on_flushed});
  if (peer.is_moving) {
    peer.sessions.erase(peer.sessions.begin());
  }
}

void Peers::on_down(Peer& peer, const Session& session) {
  const bool was_in_use = !peer.sessions.empty() && peer.session() == session;
  std::erase(peer.sessions, session);
  if (!was_in_use) {
    return;
  }
  const Error reason = session.status().error();
  peer.keys.clear();
  if (peer.sessions.empty()) {
    peer.loss = reason;
  }
  report_end(reason, std::exchange(peer.has_unconfirmed, false));
}

void Peers::report_end(const Error& reason, bool had_unconfirmed) {
  if (is_orderly(reason)) {
    return;
  }
  warn(reason.detail());
  if (had_unconfirmed) {
    completions_.fail({nullptr, FI_SEND}, reason);
  }
}

void Peers::end(Peer& peer, Operation operation, const Status& status) {
  if (status) [[likely]] {
    completions_.succeed(operation);
    return;
  }
  peer.on_error_entry();
  completions_.fail(operation, status.error());
}

[[gnu::noinline]] ssize_t Peers::refuse(Peer& peer, Operation operation, const Error& error) {
  if (error.code() == Errc::try_again || operation.has(no_entry)) {
    return -errno_of(error);
  }
  end(peer, operation, error);
  return 0;
}

void Peers::flush(Deadline deadline, Progress& progress) {
  for (const auto& [name, peer] : by_name_) {
    const auto on_done = [this, &progress](const Status& /*status*/) {
      --flushes_;
      progress.notify();
    };
    if (peer.has_unconfirmed && peer.session().flush({.on_done = on_done, .deadline = deadline})) {
      ++flushes_;
    }
  }
}

}  // namespace railyard::ofi
