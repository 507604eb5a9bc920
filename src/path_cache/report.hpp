#pragma once

// `PathCacheRequest` and `PathCacheReport`, as they cross a node's control socket.

#include <optional>

#include "base/codec.hpp"
#include "path_cache/table.hpp"

namespace railyard::path_cache {

void describe(const Contents& contents, bool with_records, PathCacheReport::Port& port);

Buffer encode_request(const PathCacheRequest& request);
/// Gives nothing if `bytes` are some other request.
std::optional<PathCacheRequest> decode_request(Bytes bytes);
Buffer encode_report(const Result<PathCacheReport>& report);
Result<PathCacheReport> decode_report(Bytes bytes);

}  // namespace railyard::path_cache
