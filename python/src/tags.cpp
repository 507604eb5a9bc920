// The receiving side of tagged messages.

#include "buffer.hpp"
#include "session.hpp"

namespace railyard::python {
namespace {

struct Filter {
  Tag tag;
  Tag mask;
  Session from;

  [[nodiscard]] TagFilter get() const { return {tag, mask, from ? &from : nullptr}; }
};

nb::object fields_of(const Envelope& envelope) {
  return nb::make_tuple(SessionHandle{envelope.session}, envelope.tag, envelope.size,
                        envelope.data);
}

ReceiveHandler keeping_envelope(Finisher finisher) {
  return [finish = std::move(finisher)](const Status& status, const Envelope& envelope) mutable {
    finish(status, status ? Value([envelope] { return fields_of(envelope); }) : Value());
  };
}

ClaimHandler keeping_claim(Finisher finisher) {
  return [finish = std::move(finisher)](Result<ClaimedMessage> claimed) mutable {
    if (!claimed) {
      finish(claimed.error());
      return;
    }
    finish({}, [message = std::move(*claimed)]() mutable { return nb::cast(std::move(message)); });
  };
}

void post(const Worker& worker, Operation& operation,
          const Function<Result<ReceiveId>(Finisher)>& submit) {
  operation.start([&](Finisher finish) {
    const ReceiveId id = submit(std::move(finish)).value();
    return [worker, id] { worker.cancel(id); };
  });
}

void receive(const Worker& worker, const Filter& filter, const Buffer& buffer, double deadline,
             Operation& operation) {
  post(worker, operation, [&](Finisher finish) {
    return worker.receive(filter.get(), buffer.bytes, keeping_envelope(std::move(finish)),
                          {deadline_at(deadline), !buffer.on_device});
  });
}

void probe(const Worker& worker, const Filter& filter, double deadline, Operation& operation) {
  post(worker, operation, [&](Finisher finish) {
    return worker.probe(filter.get(), keeping_envelope(std::move(finish)), {deadline_at(deadline)});
  });
}

void claim(const Worker& worker, const Filter& filter, double deadline, Operation& operation) {
  post(worker, operation, [&](Finisher finish) {
    return worker.claim(filter.get(), keeping_claim(std::move(finish)), {deadline_at(deadline)});
  });
}

void receive_claimed(ClaimedMessage& message, const Worker& worker, const Buffer& buffer,
                     double deadline, Operation& operation) {
  post(worker, operation, [&](Finisher finish) {
    return message.receive(buffer.bytes, keeping_envelope(std::move(finish)),
                           {deadline_at(deadline), !buffer.on_device});
  });
}

}  // namespace

void bind_tags(nb::module_& module) {
  nb::class_<Filter>(module, "Filter")
      .def_static(
          "create",
          [](Tag tag, Tag mask, const SessionHandle* from) {
            return Filter{tag, mask, from != nullptr ? from->session : Session()};
          },
          nb::arg(), nb::arg(), nb::arg().none());
  nb::class_<ClaimedMessage>(module, "ClaimedMessage")
      .def("envelope", [](const ClaimedMessage& self) { return fields_of(self.envelope()); })
      .def("receive", receive_claimed);
  module.def("receive", receive);
  module.def("probe", probe);
  module.def("claim", claim);
}

}  // namespace railyard::python
