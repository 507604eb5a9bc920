#pragma once

#include <array>
#include <string>

#include "pmd/rig.hpp"

namespace railyard::test {

inline pmd::LocalMemory ordinary(std::string& text, unsigned group = 0) {
  return {std::as_writable_bytes(std::span(text)), Rights::read_write, group};
}

/// Between all of `local` and the start of `remote`.
inline pmd::Copy copy_of(std::string& local, const pmd::RemoteMemory& remote) {
  return {reinterpret_cast<std::byte*>(local.data()), 0, remote.address, remote.key, local.size()};
}

/// The first `size` bytes of `remote`, or "refused".
inline std::string read_text(const End& end, const pmd::RemoteMemory& remote, std::size_t size) {
  std::string text(size, '?');
  const auto state = end.lane->read(std::array{copy_of(text, remote)}, 0);
  return state == pmd::CopyState::done ? text : "refused";
}

inline pmd::CopyState write_text(const End& end, const pmd::RemoteMemory& remote,
                                 std::string text) {
  return end.lane->write(std::array{copy_of(text, remote)}, 0);
}

}  // namespace railyard::test
