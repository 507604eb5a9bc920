#pragma once

// `PathRequest` and `PathReport`, as they cross a node's control socket.

#include <optional>

#include "base/codec.hpp"
#include "ib_pmd/sa/table.hpp"

namespace railyard::ib::sa {

void describe(const Contents& contents, bool with_records, PathReport::Port& port);

Buffer encode_request(const PathRequest& request);
/// Nothing if `bytes` are some other request.
std::optional<PathRequest> decode_request(Bytes bytes);
Buffer encode_report(const Result<PathReport>& report);
Result<PathReport> decode_report(Bytes bytes);

}  // namespace railyard::ib::sa
