// Runs Python's handlers on the workers.

#include "buffer.hpp"
#include "session.hpp"

namespace railyard::python {
namespace {

/// What a handler gets beside its payload. Python keeps it for as long as it works on the message.
struct Delivery {
  Session session;
  const Message* message = nullptr;  ///< only while the worker is in the handler
  Responder responder{};
  Payload retained{};
};

/// Calls `handler(payload, delivery)`, which returns None or the reason for a failure.
Status deliver(const Reference& handler, Bytes payload, Delivery&& delivery) {
  const WithGil gil;
  if (!gil) {
    return Error(Errc::shut_down, "the interpreter is exiting");
  }
  gil.keep_thread_state();
  const nb::bytes copy = to_python(payload);
  const nb::object lent = nb::cast(std::move(delivery));
  nb::object failure;
  run_or_park([&] {
    failure =
        nb::steal(PyObject_CallFunctionObjArgs(handler.get(), copy.ptr(), lent.ptr(), nullptr));
    if (!failure.is_valid()) {
      pass_on_exception(handler.get());
    }
  });
  nb::inst_ptr<Delivery>(lent)->message = nullptr;
  if (!failure.is_valid()) {
    nb::inst_ptr<Delivery>(lent)->responder = {};  // The traceback would keep the caller waiting.
    return Error(Errc::rejected, "the handler could not be run");
  }
  if (failure.is_none()) {
    return {};
  }
  return Error(Errc::rejected, std::string(as_text(bytes_of(nb::cast<nb::bytes>(failure)))));
}

void on_message(const Worker& worker, HandlerId id, nb::handle function) {
  worker.on_message(id, [handler = Reference(function)](const Message& message) {
    // The exception tells the sender that its message has failed.
    deliver(handler, message.payload(), {message.session(), &message}).value();
  });
}

void on_call(const Worker& worker, HandlerId id, nb::handle function) {
  worker.on_call(id, [handler = Reference(function)](const Message& request, Responder responder) {
    // A responder that is dropped fails its call.
    std::ignore =
        deliver(handler, request.payload(), {request.session(), &request, std::move(responder)});
  });
}

void on_session(const Worker& worker, nb::handle function) {
  worker.on_session([handler = Reference(function)](const Session& session, SessionEvent event) {
    const auto report = [&](std::string_view name) {
      std::ignore = deliver(handler, as_bytes(name), {session});
    };
    if (event == SessionEvent::up) {
      report("up");
    } else if (event == SessionEvent::restarted) {
      report("restarted");
    } else if (event == SessionEvent::down) {
      report("down");
    }
  });
}

void on_accept(const Worker& worker, nb::handle function) {
  worker.on_accept([handler = Reference(function)](const Session& session, Bytes greeting) {
    return deliver(handler, greeting, {session});
  });
}

/// `function` may be None. The operation ends once that has run.
void start_timer(const Worker& worker, double when, nb::handle function, Operation& operation) {
  operation.start([&](Finisher finisher) {
    auto on_time = [handler = Reference(function.is_none() ? nb::handle() : function),
                    finish = std::move(finisher)](const Status& status) mutable {
      if (!status || handler.get() == nullptr) {
        finish(status);
        return;
      }
      const Status ran = deliver(handler, {}, {Session()});
      finish(ran ? ran : Error(Errc::handler_threw, std::string(ran.error().detail())));
    };
    const TimerId id = worker.start_timer(deadline_at(when), std::move(on_time)).value();
    return [worker, id] { worker.cancel(id); };
  });
}

/// A reply that fails is its caller's news, so nothing is raised for it.
void reply(Delivery& self, nb::pointer_and_handle<Buffer> payload) {
  Bytes bytes = payload.p->bytes;
  Options options{.on_host = !payload.p->on_device};
  if (payload.p->on_device) {
    options.precondition = precondition_for(0);
    options.on_done = [borrowed = Reference(payload.h)](const Status&) {};
  } else if (bytes.size() > small_message_size) {
    // The handler may change its array as soon as it has returned it.
    std::vector<std::byte> copy(bytes.begin(), bytes.end());
    bytes = copy;
    options.on_done = [borrowed = std::move(copy)](const Status&) {};
  }
  std::ignore = self.responder.reply(bytes, std::move(options));
}

}  // namespace

void bind_handlers(nb::module_& module) {
  nb::class_<Delivery>(module, "Delivery")
      .def("session", [](const Delivery& self) { return SessionHandle{self.session}; })
      .def("retain",
           [](Delivery& self) {
             if (self.message != nullptr) {
               self.retained = self.message->retain().value();
             }
           })
      .def("reply", reply)
      .def("fail", [](Delivery& self, std::uint32_t code, const nb::bytes& text) {
        std::ignore = self.responder.fail(code, as_text(bytes_of(text)));
      });
  module.def("on_message", on_message);
  module.def("on_call", on_call);
  module.def("on_session", on_session);
  module.def("on_accept", on_accept);
  module.def("start_timer", start_timer, nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
}

}  // namespace railyard::python
