#include "path_cache/sharing.hpp"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>

#include "base/errors.hpp"
#include "base/socket.hpp"
#include "base/text.hpp"
#include "base/units.hpp"
#include "path_cache/record.hpp"

namespace railyard::path_cache {
namespace {

using namespace std::chrono_literals;

// Every packet starts with this, and then its kind.
constexpr std::uint8_t sharing_version = 1;
enum class PacketKind : std::uint8_t { part, alive, failure };

constexpr std::size_t records_per_part = 512;
constexpr std::size_t longest_problem = 1 * kib;
constexpr std::size_t longest_packet = records_per_part * record_size + 2 * longest_problem;
constexpr std::size_t max_records = std::size_t{last_unicast_lid} * max_paths_per_dest;
constexpr int packets_per_turn = 16;
constexpr Duration keepalive_interval = 2s;
constexpr Duration keepalive_timeout = 3 * keepalive_interval;
constexpr Duration pause_for_backlog = std::chrono::milliseconds(10);

Encoder begin_packet(PacketKind kind) {
  Encoder packet;
  packet.put(sharing_version).put(kind);
  return packet;
}

/// Returns false, with errno set, if the packet was not sent.
bool send_to(const Fd& socket, const Encoder& packet) {
  return ::send(socket.get(), packet.bytes().data(), packet.bytes().size(), MSG_NOSIGNAL) >= 0;
}

/// Fails with `try_again()` if no packet waits, and otherwise if the other end has gone.
Result<Bytes> receive_from(const Fd& socket, MutableBytes buffer) {
  const ssize_t size = ::recv(socket.get(), buffer.data(), buffer.size(), 0);
  if (size > 0) {
    return buffer.first(static_cast<std::size_t>(size));
  }
  return size < 0 && errno == EAGAIN ? Error(Errc::try_again)
                                     : Error(Errc::peer_lost, "the node that shared it has gone");
}

}  // namespace

std::string server_socket_name(uid_t user, const Gid& source) {
  return fmt::format("railyard-paths/{}/{}", user, source.to_string());
}

TableServer::TableServer(EventLoop& loop, Fd listener, Function<void(const Gid&)> on_failure)
    : loop_(loop),
      on_failure_(std::move(on_failure)),
      listener_(loop, std::move(listener), [this](Fd socket) { on_accept(std::move(socket)); }) {
  send_keepalives();
}

void TableServer::share(const Contents& contents) {
  if (contents == contents_) {
    return;
  }
  contents_ = contents;
  for (auto& [descriptor, client] : clients_) {
    client.next_record = 0;
    client.watch.change(EPOLLIN | EPOLLOUT);
  }
}

void TableServer::on_accept(Fd socket) {
  if (clients_.size() == max_clients) {
    return;
  }
  const int descriptor = socket.get();
  Client& client = clients_.emplace(descriptor, Client{std::move(socket)}).first->second;
  client.watch =
      loop_.watch(descriptor, EPOLLIN | EPOLLOUT, [this, descriptor](std::uint32_t ready) {
        if ((ready & EPOLLERR) != 0 || !serve(clients_.at(descriptor))) {
          clients_.erase(descriptor);
        }
      });
}

bool TableServer::serve(Client& client) {
  std::array<std::byte, 64> buffer{};
  const auto packet = receive_from(client.socket, buffer);
  if (packet) {
    Decoder decoder(*packet);
    const bool known = decoder.get<std::uint8_t>() == sharing_version &&
                       decoder.get<PacketKind>() == PacketKind::failure;
    const auto destination = decoder.get<Gid>();
    if (!known || !decoder.ok()) {
      return false;
    }
    on_failure_(destination);
  }
  return !packet.failed() && send_parts(client);
}

bool TableServer::send_parts(Client& client) {
  const auto records = contents_.table ? contents_.table->records() : std::span<PathRecord>();
  for (int count = 0; count < packets_per_turn && client.next_record; ++count) {
    const std::size_t first = *client.next_record;
    const std::size_t size = std::min(records.size() - first, records_per_part);
    Encoder part = begin_packet(PacketKind::part);
    part.put(contents_.state).put(static_cast<std::uint32_t>(records.size()));
    part.put(static_cast<std::uint32_t>(first)).put_text(contents_.device);
    part.put_text(contents_.problem.substr(0, longest_problem));
    put_records(part, records.subspan(first, size));
    if (!send_to(client.socket, part)) {
      return errno == EAGAIN;
    }
    client.next_record = first + size;
    if (first + size == records.size()) {
      client.next_record.reset();
      client.watch.change(EPOLLIN);
    }
  }
  return true;
}

void TableServer::send_keepalives() {
  for (const auto& [descriptor, client] : clients_) {
    send_to(client.socket, begin_packet(PacketKind::alive));
  }
  next_keepalive_ = loop_.after(keepalive_interval, [this] { send_keepalives(); });
}

std::unique_ptr<TableClient> TableClient::open(EventLoop& loop, const CacheSettings& settings,
                                               const Gid& source, Function<void()> on_change) {
  auto client = std::make_unique<TableClient>(loop, settings, source, std::move(on_change));
  return client->dial() ? std::move(client) : nullptr;
}

TableClient::TableClient(EventLoop& loop, const CacheSettings& settings, const Gid& source,
                         Function<void()> on_change)
    : loop_(loop), settings_(settings), source_(source), on_change_(std::move(on_change)) {
  reset_timeout();
}

bool TableClient::dial() {
  bool is_busy = false;
  for (const uid_t user : {settings_.trusted_user.value_or(0), uid_t{0}, ::geteuid()}) {
    auto socket = connect_local(server_socket_name(user, source_), SOCK_SEQPACKET);
    is_busy = is_busy || socket.try_again();
    // Anyone can take any socket name, so the kernel is asked who took this one.
    if (const auto server = socket ? peer_credentials(*socket) : std::nullopt;
        server && server->uid == user) {
      socket_ = std::move(*socket);
      watch_ = loop_.watch(socket_.get(), EPOLLIN, [this](std::uint32_t) { receive(); });
      return true;
    }
  }
  if (is_busy) {
    watch_ = loop_.after(pause_for_backlog, [this] {
      if (!dial()) {
        end({Errc::peer_lost, "the node that shared it has gone"});
      }
    });
  }
  return is_busy;
}

void TableClient::report_failure(const Gid& destination) {
  send_to(socket_, begin_packet(PacketKind::failure).put(destination));
}

void TableClient::receive() {
  Buffer buffer(longest_packet);
  for (int count = 0; count < packets_per_turn; ++count) {
    const auto packet = receive_from(socket_, buffer);
    if (packet.try_again()) {
      return;
    }
    if (const Status taken = packet ? take(*packet) : packet.error(); !taken) {
      end(taken.error());
      return;
    }
    reset_timeout();
  }
}

Status TableClient::take(Bytes packet) {
  using State = PathCacheReport::State;
  Decoder decoder(packet);
  if (const auto version = decoder.get<std::uint8_t>(); version != sharing_version) {
    return fail(Errc::incompatible, "its format is {}, not {}; run one release on this host",
                version, sharing_version);
  }
  const auto kind = decoder.get<PacketKind>();
  if (kind == PacketKind::alive) {
    return {};
  }
  Contents contents{.state = decoder.get<State>()};
  const auto total = decoder.get<std::uint32_t>();
  const auto first = decoder.get<std::uint32_t>();
  contents.device = printable(decoder.get_text());
  contents.problem = printable(decoder.get_text());
  if (first == 0) {
    gathered_.clear();
  }
  if (!decoder.ok() || kind != PacketKind::part || contents.state == State::idle ||
      contents.state > State::failed || total > max_records || first != gathered_.size() ||
      !take_records(decoder.rest(), record_size, source_, gathered_) || gathered_.size() > total) {
    return fail(Errc::protocol, "what the sharing node sent is malformed; restart that node");
  }
  if (gathered_.size() == total) {
    const std::vector<PathRecord> records = std::exchange(gathered_, {});
    if (contents.state == State::ready || contents.state == State::stale) {
      contents.table = std::make_shared<const PathTable>(
          records, settings_.paths_per_dest, contents_ ? contents_->table.get() : nullptr);
    }
    contents_ = std::move(contents);
    on_change_();
  }
  return {};
}

void TableClient::reset_timeout() {
  timeout_ = loop_.after(keepalive_timeout, [this] {
    end({Errc::timed_out, "the node that shares it is silent; see whether that is stopped"});
  });
}

void TableClient::end(Error reason) {
  status_ = std::move(reason);
  watch_.reset();
  timeout_.reset();
  on_change_();
}

}  // namespace railyard::path_cache
