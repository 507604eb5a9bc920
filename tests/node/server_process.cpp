// A server that tests can stop and kill. It prints its address, and ends with its standard input.

#include <iostream>
#include <limits>

#include <railyard/railyard.hpp>

#include "support/ethernet.hpp"

using namespace railyard;

namespace {

/// A call that fails is dropped.
void serve_device(Node& node, const Worker& worker, Region& region) {
  worker.on_call(4, [&](const Message& device, Responder responder) {
    region = {};
    if (auto made = node.allocate_on(device.text(), std::size_t{1} << 20U)) {
      region = std::move(*made);
      std::ignore = responder.reply(region.key().encoded());
    }
  });
  worker.on_call(5, [&](const Message&, Responder responder) {
    std::ignore = responder.reply(region.bytes());
  });
  worker.on_call(6, [&](const Message&, Responder responder) {
    if (const auto key = region.issue_key(0, region.bytes().size(), Rights::read)) {
      std::ignore = responder.reply(key->encoded());
    }
  });
  worker.on_call(7, [&](const Message& key, Responder responder) {
    std::ignore =
        region.revoke(Key::decode(key.payload()).value_or(Key()),
                      [later = std::move(responder)]() mutable { std::ignore = later.reply(); });
  });
  // Lends the region's second and first quarters.
  worker.on_call(8, [&, lease = Lease()](const Message&, Responder responder) mutable {
    const auto pages =
        PageList::create(std::array{PageRun{&region, 0, region.bytes().size() / 4, 4}});
    lease = pages.value().lease(std::array<PageIndex, 2>{1, 0}, Rights::read_write).value();
    std::ignore = responder.reply(lease.key().encoded());
  });
}

}  // namespace

int main(int argc, char** argv) {
  auto config = Config::from_arguments(argc, argv);
  auto node = config && test::probe_rigs_ports() && config->set("key", "a key for the tests alone")
                  ? Node::start(*config)
                  : Error(Errc::bad_config);
  auto region = node ? node->allocate(std::size_t{1} << 20U) : node.error();
  if (!region) {
    std::cerr << region.error().message() << '\n';
    return 1;
  }
  const Key key = region->key();
  std::uint64_t messages = 0;
  Region on_device;
  const Status launched = node->launch([&](const Worker& worker) {
    worker.on_message(1, [&](const Message&) { ++messages; });
    worker.on_call(2, [&](const Message&, Responder responder) {
      std::ignore = responder.reply(as_bytes(std::to_string(messages)));
    });
    worker.on_call(3, [&](const Message&, Responder responder) {
      std::ignore = responder.reply(key.encoded());
    });
    serve_device(*node, worker, on_device);
  });
  std::cout << node->address() << '\n' << std::flush;
  std::cin.ignore(std::numeric_limits<std::streamsize>::max());
  return launched && node->shutdown(after(std::chrono::seconds(10))) ? 0 : 1;
}
