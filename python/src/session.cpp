#include "session.hpp"

#include <numeric>

#include "buffer.hpp"
#include "memory.hpp"

namespace railyard::python {
namespace {

using Notice = std::optional<std::pair<HandlerId, nb::bytes>>;

void send(const SessionHandle& self, HandlerId handler, const Buffer& payload, Stream stream,
          double deadline, Operation& operation) {
  self.start(operation, [&](Finisher finish) {
    return self.session.send(
        handler, payload.bytes,
        {std::move(finish), deadline_at(deadline), precondition_for(stream), !payload.on_device});
  });
}

void send_tagged(const SessionHandle& self, Tag tag, std::uint64_t data, bool synchronous,
                 const Buffer& payload, Stream stream, double deadline, Operation& operation) {
  self.start(operation, [&](Finisher finish) {
    return self.session.send_tagged(
        {.tag = tag, .payload = payload.bytes, .data = data, .synchronous = synchronous},
        {std::move(finish), deadline_at(deadline), precondition_for(stream), !payload.on_device});
  });
}

/// The reply is copied, since a retained one would hold the peer back until Python asked for it.
ReplyHandler keeping_reply(Finisher finisher) {
  return [finish = std::move(finisher)](const Result<Message>& reply) mutable {
    if (!reply) {
      finish(reply.error());
      return;
    }
    finish({}, [copy = std::string(reply->text())] { return to_python(as_bytes(copy)); });
  };
}

void call(const SessionHandle& self, HandlerId handler, const Buffer& request, Stream stream,
          double deadline, Operation& operation) {
  self.start(operation, [&](Finisher finish) {
    return self.session.call(handler, request.bytes, keeping_reply(std::move(finish)),
                             {deadline_at(deadline), precondition_for(stream), !request.on_device});
  });
}

/// `what` is a `Range` or `PagePairs`.
void transfer(const SessionHandle& self, bool is_put, const auto& what, const Notice& notice,
              Stream stream, double deadline, Operation& operation) {
  self.start(operation, [&](Finisher finish) {
    TransferOptions options{.on_done = std::move(finish),
                            .deadline = deadline_at(deadline),
                            .precondition = precondition_for(stream)};
    if (notice) {
      options.notify = {notice->first, bytes_of(notice->second)};
    }
    return is_put ? self.session.put(what, std::move(options))
                  : self.session.get(what, std::move(options));
  });
}

void transfer_range(const SessionHandle& self, bool is_put, const OwnedRegion& region,
                    std::size_t offset, const nb::bytes& encoded_key, std::uint64_t remote_offset,
                    std::size_t size, const Notice& notice, Stream stream, double deadline,
                    Operation& operation) {
  const Key key = key_of(encoded_key);
  const Range range{&region.get(), offset, &key, remote_offset, size};
  transfer(self, is_put, range, notice, stream, deadline, operation);
}

void transfer_pages(const SessionHandle& self, bool is_put, const PageList& local,
                    const Buffer& local_indices, const RemotePageList& remote,
                    const Buffer* remote_indices, const Notice& notice, Stream stream,
                    double deadline, Operation& operation) {
  const std::vector<PageIndex> ours = indices_in(local_indices);
  std::vector<PageIndex> theirs;
  if (remote_indices != nullptr) {
    theirs = indices_in(*remote_indices);
  } else {
    theirs.resize(ours.size());
    std::iota(theirs.begin(), theirs.end(), 0);
  }
  transfer(self, is_put, PagePairs{&local, ours, &remote, theirs}, notice, stream, deadline,
           operation);
}

AtomicHandler keeping_old_value(Finisher finisher) {
  return [finish = std::move(finisher)](const Result<std::uint64_t>& old) mutable {
    if (!old) {
      finish(old.error());
      return;
    }
    finish({}, [value = *old] { return nb::cast(value); });
  };
}

void atomic(const SessionHandle& self, std::uint8_t op, const nb::bytes& encoded_key,
            std::uint64_t offset, std::uint64_t operand, std::uint64_t expected, std::size_t size,
            double deadline, Operation& operation) {
  const Key key = key_of(encoded_key);
  self.start(operation, [&](Finisher finish) {
    return self.session.atomic({static_cast<AtomicOp>(op), &key, offset, operand, expected, size},
                               keeping_old_value(std::move(finish)), {deadline_at(deadline)});
  });
}

/// The library's flush reports only on operations with no callback, and all of these have one.
Completion reporting_failures(Finisher finisher, std::shared_ptr<Unreported> failure) {
  return [finish = std::move(finisher), failure = std::move(failure)](const Status& ended) mutable {
    const std::optional<Errc> code = ended ? failure->exchange(std::nullopt) : std::nullopt;
    if (!code) {
      finish(ended);
      return;
    }
    finish(Error(*code, "an earlier operation failed with " + std::string(to_string(*code)) +
                            "; ask it for its result to learn more")
               .with(Outcome::unknown));
  };
}

void flush(const SessionHandle& self, double deadline, Operation& operation) {
  self.start(operation, [&](Finisher finish) {
    return self.session.flush(
        {reporting_failures(std::move(finish), self.unreported), deadline_at(deadline)});
  });
}

nb::tuple info(const SessionHandle& self) {
  const SessionInfo info = self.session.info();
  return nb::make_tuple(to_python(info.peer), to_python(info.peer_name), info.peer_incarnation,
                        info.peer_worker, info.peer_workers, to_python(info.local_nid),
                        to_python(info.peer_nid), to_python(info.driver), info.encrypted);
}

}  // namespace

void SessionHandle::start(Operation& operation,
                          const Function<Result<OperationId>(Finisher)>& submit) const {
  operation.start(
      [&](Finisher finish) {
        const OperationId id = submit(std::move(finish)).value();
        return [owner = session, id] { owner.cancel(id); };
      },
      unreported);
}

void bind_session(nb::module_& module) {
  nb::class_<SessionHandle>(module, "Session")
      .def("send", send)
      .def("send_tagged", send_tagged)
      .def("call", call)
      .def("transfer_range", transfer_range)
      .def("transfer_pages", transfer_pages, nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg())
      .def("atomic", atomic)
      .def("flush", flush)
      .def("info", info)
      .def("identity", [](const SessionHandle& self) { return std::hash<Session>()(self.session); })
      .def("check", [](const SessionHandle& self) { self.session.status().value(); })
      .def("close", [](const SessionHandle& self) { self.session.close(); });
}

}  // namespace railyard::python
