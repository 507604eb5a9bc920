#pragma once

#include <memory>

#include "files/root.hpp"
#include "files/sink.hpp"

namespace railyard::files {

/// Writes a file or a directory at the path of `begin`, or in it, by the rules of cp.
std::unique_ptr<Sink> make_disk_sink(const Root& root, const Begin& begin, std::stop_token stop);

}  // namespace railyard::files
