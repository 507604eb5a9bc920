#include "files/server.hpp"

#include <map>

#include "files/protocol.hpp"

namespace railyard::files {
namespace {

/// Bounds the descriptors and the memory that one worker's clients hold.
constexpr std::size_t max_clients = 256;

/// Counts as one of a client's requests for as long as any copy of it exists.
using Ticket = std::shared_ptr<const bool>;

}  // namespace

/// One session's open files. Only `admit` is for the worker; the rest is for the helper.
class Server::Client {
 public:
  explicit Client(const Exports& exports) : exports_(exports) {}

  /// Empty if the client has too many requests under way. A reply can reach it before its ticket
  /// is given back, hence the margin.
  [[nodiscard]] Ticket admit() const {
    return static_cast<std::size_t>(ticket_.use_count()) <= 2 * max_requests ? ticket_ : nullptr;
  }

  void serve(HandlerId handler, Bytes request, Responder& responder, Ticket ticket) {
    switch (handler) {
      case handler::open:
        apps::answer(responder, open(request));
        break;
      case handler::read:
        reply_with_data(responder, read(request), std::move(ticket));
        break;
      default:
        acknowledge(responder, handler == handler::write ? write(request) : finish(request));
    }
  }

  void close_files() { files_.clear(); }

 private:
  static void acknowledge(Responder& responder, const Status& status) {
    apps::answer(responder, status ? Result<Buffer>(Buffer()) : status.error());
  }

  static void reply_with_data(Responder& responder, Result<Buffer> data, Ticket ticket) {
    if (!data) {
      apps::refuse(responder, data.error());
      return;
    }
    const Bytes borrowed = *data;
    auto release = [data = std::move(*data), ticket = std::move(ticket)](const Status&) {};
    if (const Status sent = responder.reply(borrowed, {.on_done = std::move(release)}); !sent) {
      apps::refuse(responder, sent.error());
    }
  }

  Result<Buffer> open(Bytes request) {
    if (files_.size() >= max_open_files) {
      return fail(Errc::in_use, "{} files are open on this session; finish one", files_.size());
    }
    const auto decoded = decode_open(request);
    auto file = decoded ? exports_.open(*decoded) : decoded.error();
    if (!file) {
      return file.error();
    }
    const Opened opened{++last_handle_, (*file)->attributes()};
    files_[opened.handle] = std::move(*file);
    return encode(opened);
  }

  Result<Buffer> read(Bytes request) {
    Decoder decoder(request);
    const auto extent = decoder.get<Extent>();
    File* const file = find(extent.handle);
    if (file == nullptr || extent.size > max_extent_size) {
      return apps::malformed("request to read");
    }
    Buffer data(extent.size);
    if (auto filled = file->read(extent.offset, data); !filled) {
      return filled.error();
    }
    return data;
  }

  Status write(Bytes request) {
    Decoder decoder(request);
    const auto extent = decoder.get<Extent>();
    const Bytes data = decoder.take(extent.size);
    File* const file = find(extent.handle);
    if (file == nullptr || !decoder.ok()) {
      return apps::malformed("request to write");
    }
    return file->write(extent.offset, data);
  }

  Status finish(Bytes request) {
    const auto entry = files_.extract(Decoder(request).get<Handle>());
    return entry ? entry.mapped()->finish() : apps::malformed("request to finish");
  }

  /// A request that was cut short decodes to the handle 0, which is never given out.
  File* find(Handle handle) {
    const auto found = files_.find(handle);
    return found == files_.end() ? nullptr : found->second.get();
  }

  const Exports& exports_;
  Ticket ticket_ = std::make_shared<const bool>();
  Handle last_handle_ = 0;
  std::map<Handle, std::unique_ptr<File>> files_;
};

void Server::install(const Worker& worker) {
  for (const HandlerId id : {handler::open, handler::read, handler::write, handler::finish}) {
    worker.on_call(id, [this, id](const Message& request, Responder responder) {
      on_request(id, request, std::move(responder));
    });
  }
  worker.on_session([this](const Session& session, SessionEvent event) {
    if (event == SessionEvent::down) {
      forget(session);
    }
  });
}

void Server::on_request(HandlerId handler, const Message& request, Responder responder) {
  const SessionCore* const session = request.session().core();
  if (!clients_.contains(session) && clients_.size() < max_clients) {
    clients_.emplace(session, std::make_shared<Client>(exports_));
  }
  const auto found = clients_.find(session);
  Ticket ticket = found == clients_.end() ? nullptr : found->second->admit();
  if (!ticket) {
    apps::refuse(responder, fail(Errc::in_use, "too many copies are under way; try again later"));
    return;
  }
  auto payload = request.retain();
  if (!payload) {
    apps::refuse(responder, payload.error());
    return;
  }
  helper_.submit([client = found->second, handler, payload = std::move(*payload),
                  responder = std::move(responder), ticket = std::move(ticket)]() mutable {
    client->serve(handler, payload.bytes(), responder, std::move(ticket));
  });
}

/// Closing an unfinished file frees its blocks, which can take long.
void Server::forget(const Session& session) {
  if (auto entry = clients_.extract(session.core())) {
    helper_.submit([client = std::move(entry.mapped())] { client->close_files(); });
  }
}

}  // namespace railyard::files
