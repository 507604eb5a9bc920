#include "files/copy_end.hpp"

#include "files/disk_sink.hpp"

namespace railyard::files {
namespace {

Result<Packet> acknowledge(const Status& status) {
  return status ? Result<Packet>(seal({})) : status.error();
}

Error out_of_turn() { return fail(Errc::protocol, "no copy that takes this request is under way"); }

}  // namespace

void CopyEnd::call(HandlerId handler, Packet request, OnReply on_reply) {
  io_thread_.submit([this, handler, request = std::move(request), on_reply = std::move(on_reply)] {
    auto reply = answer(handler, request.bytes);
    if (!reply) {
      close();
    }
    on_reply(std::move(reply));
  });
}

void CopyEnd::abandon() {
  stop_.request_stop();
  io_thread_.submit([this] { close(); });
}

Result<Packet> CopyEnd::answer(HandlerId handler, Bytes packet) {
  try {
    const auto body = unseal(packet);
    return body ? serve(handler, *body) : body.error();
  } catch (const std::bad_alloc&) {  // the client would wait for ever
    return fail(Errc::system, "the copy ran out of memory; copy fewer files at a time");
  }
}

Result<Packet> CopyEnd::serve(HandlerId handler, Bytes request) {
  switch (handler) {
    case handler::begin:
      return source_ || sink_ ? out_of_turn() : begin(request);
    case handler::list: {
      const auto page = source_ ? source_->list() : out_of_turn();
      return page ? Result<Packet>(seal(*page)) : page.error();
    }
    case handler::offer:
      return sink_ ? offer(request) : out_of_turn();
    case handler::digest:
      return source_ || sink_ ? digest(request) : out_of_turn();
    case handler::read:
      return source_ ? read(request) : out_of_turn();
    case handler::write:
      return sink_ ? write(request) : out_of_turn();
    default:
      return source_ || sink_ ? finish() : out_of_turn();
  }
}

Result<Packet> CopyEnd::begin(Bytes request) {
  const auto begin = decode_begin(request);
  const auto location = begin ? locate_(*begin) : begin.error();
  if (!location) {
    return location.error();
  }
  const auto& [root, memory] = *location;
  if (begin->for_writing) {
    auto sink = memory != nullptr ? open_memory_sink(*memory, *begin, stop_.get_token())
                                  : make_disk_sink(root, *begin, stop_.get_token());
    if (!sink) {
      return sink.error();
    }
    sink_ = std::move(*sink);
    return seal({});
  }
  auto source = memory != nullptr ? open_memory_source(*memory, *begin)
                                  : open_disk_source(root, *begin, stop_.get_token());
  if (!source) {
    return source.error();
  }
  source_ = std::move(*source);
  return seal(bytes_of(source_->totals()));
}

Result<Packet> CopyEnd::offer(Bytes request) {
  auto page = decode_page(request);
  const auto held = page ? sink_->offer(std::move(*page)) : page.error();
  return held ? Result<Packet>(seal(std::as_bytes(std::span(*held)))) : held.error();
}

Result<Packet> CopyEnd::digest(Bytes request) {
  Decoder decoder(request);
  const auto extents = decode_extents(decoder, source_ ? source_->page() : sink_->page());
  if (!extents) {
    return extents.error();
  }
  const auto buffer = buffers_.take(size_of(*extents));
  Encoder checksums;
  for (const Extent& extent : *extents) {
    const MutableBytes bytes = std::span(*buffer).first(extent.size);
    if (auto done = source_ ? source_->read(extent, bytes) : sink_->read(extent, bytes); !done) {
      return done.error();
    }
    checksums.put(checksum(bytes));
  }
  return seal(checksums.bytes());
}

Result<Packet> CopyEnd::read(Bytes request) {
  Decoder decoder(request);
  const auto extents = decode_extents(decoder, source_->page());
  if (!extents) {
    return extents.error();
  }
  const Buffer header = encode(*extents);
  const std::size_t size = header.size() + size_of(*extents);
  auto buffer = buffers_.take(sizeof(Checksum) + size);
  MutableBytes rest = std::span(*buffer).subspan(sizeof(Checksum));
  copy_bytes(rest.data(), header);
  rest = rest.subspan(header.size());
  for (const Extent& extent : *extents) {
    if (auto done = source_->read(extent, rest.first(extent.size)); !done) {
      return done.error();
    }
    rest = rest.subspan(extent.size);
  }
  return seal_in_place(std::move(buffer), size);
}

Result<Packet> CopyEnd::write(Bytes request) {
  Decoder decoder(request);
  const auto extents = decode_extents(decoder, sink_->page());
  if (!extents || decoder.rest().size() < size_of(*extents)) {
    return extents ? apps::malformed("request to write") : extents.error();
  }
  Status status;
  for (const Extent& extent : *extents) {
    status = status ? sink_->write(extent, decoder.take(extent.size)) : status;
  }
  return acknowledge(status);
}

Result<Packet> CopyEnd::finish() {
  const Status status = sink_ ? sink_->finish() : Status();
  close();
  return acknowledge(status);
}

void CopyEnd::close() {
  source_.reset();
  sink_.reset();
  buffers_ = {};
}

}  // namespace railyard::files
