// tools/vnic, for a test that runs on host 0 of a fabric.
#pragma once

#include <cstdint>
#include <string>

namespace vnic::test {

/// Runs it for this host, and returns its output.
std::string tool(const std::string& arguments);
/// A figure from --stats. An error is named by its number.
std::uint64_t figure(int device, const std::string& name);

}  // namespace vnic::test
