#pragma once

// `PathCacheRequest` and `PathCacheReport`, as they cross a node's control socket.

#include <optional>

#include "base/codec.hpp"
#include "ib_pmd/sa/table.hpp"

namespace railyard::ib::sa {

void describe(const Contents& contents, bool with_records, PathCacheReport::Port& port);

Buffer encode_request(const PathCacheRequest& request);
/// Nothing if `bytes` are some other request.
std::optional<PathCacheRequest> decode_request(Bytes bytes);
Buffer encode_report(const Result<PathCacheReport>& report);
Result<PathCacheReport> decode_report(Bytes bytes);

}  // namespace railyard::ib::sa
