#include "path_cache/report.hpp"

#include "base/errors.hpp"
#include "path_cache/record.hpp"

namespace railyard::path_cache {
namespace {

// The tags include the version of both layouts.
constexpr std::string_view request_tag = "paths1";
constexpr std::uint8_t no_error = 0;

std::uint8_t flag(bool truth) { return truth ? 1 : 0; }
bool get_flag(Decoder& decoder) { return decoder.get<std::uint8_t>() != 0; }

template <Plain T>
void put_optional(Encoder& encoder, const std::optional<T>& value) {
  encoder.put(flag(value.has_value())).put(value.value_or(T{}));
}

template <Plain T>
std::optional<T> get_optional(Decoder& decoder) {
  const bool present = get_flag(decoder);
  const T value = decoder.get<T>();
  return present ? std::optional(value) : std::nullopt;
}

}  // namespace

void describe(const Contents& contents, bool with_records, PathCacheReport::Port& port) {
  port.device = contents.device;
  port.state = contents.state;
  port.problem = contents.problem;
  if (with_records && contents.table) {
    port.paths.assign(contents.table->records().begin(), contents.table->records().end());
  }
}

Buffer encode_request(const PathCacheRequest& request) {
  Encoder encoder;
  encoder.append(as_bytes(request_tag)).put(flag(request.refresh));
  put_optional(encoder, request.lookup);
  put_optional(encoder, request.paths_per_dest);
  return encoder.put(flag(request.with_records)).take();
}

std::optional<PathCacheRequest> decode_request(Bytes bytes) {
  Decoder decoder(bytes);
  const bool tagged = as_text(decoder.take(request_tag.size())) == request_tag;
  const PathCacheRequest request{.refresh = get_flag(decoder),
                                 .lookup = get_optional<PathLookup>(decoder),
                                 .paths_per_dest = get_optional<unsigned>(decoder),
                                 .with_records = get_flag(decoder)};
  return tagged && decoder.ok() ? std::optional(request) : std::nullopt;
}

Buffer encode_report(const Result<PathCacheReport>& report) {
  Encoder encoder;
  if (!report) {
    return encoder.put(report.error().code()).put_text(report.error().detail()).take();
  }
  encoder.put(no_error).put(report->lookup).put(report->paths_per_dest);
  for (const PathCacheReport::Port& port : report->ports) {
    encoder.put_text(port.device).put(port.gid).put(port.state).put_text(port.problem);
    encoder.put(flag(port.borrowed)).put(flag(port.subscribed)).put(flag(port.refreshing));
    encoder.put(port.hits).put(port.misses).put(port.queries).put(port.table_queries);
    encoder.put(static_cast<std::uint32_t>(port.paths.size()));
    put_records(encoder, port.paths);
  }
  return encoder.take();
}

Result<PathCacheReport> decode_report(Bytes bytes) {
  Decoder decoder(bytes);
  if (const auto code = decoder.get<std::uint8_t>(); code != no_error) {
    return Error(errc_from_wire(code), decoder.get_text());
  }
  PathCacheReport report{.lookup = decoder.get<PathLookup>(),
                         .paths_per_dest = decoder.get<unsigned>()};
  bool sound = decoder.ok();
  while (sound && !decoder.rest().empty()) {
    report.ports.push_back({.device = decoder.get_text(),
                            .gid = decoder.get<Gid>(),
                            .state = decoder.get<PathCacheReport::State>(),
                            .problem = decoder.get_text(),
                            .borrowed = get_flag(decoder),
                            .subscribed = get_flag(decoder),
                            .refreshing = get_flag(decoder),
                            .hits = decoder.get<std::uint64_t>(),
                            .misses = decoder.get<std::uint64_t>(),
                            .queries = decoder.get<std::uint64_t>(),
                            .table_queries = decoder.get<std::uint64_t>()});
    PathCacheReport::Port& port = report.ports.back();
    const Bytes records = decoder.take(decoder.get<std::uint32_t>() * record_size);
    sound = decoder.ok() && take_records(records, record_size, port.gid, port.paths);
  }
  if (!sound) {
    return fail(Errc::protocol, "the node's report is malformed; use the tool of its release");
  }
  return report;
}

}  // namespace railyard::path_cache
