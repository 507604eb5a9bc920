#include "ib_pmd/link_width.hpp"

#include <iterator>
#include <string>

#include "base/input_file.hpp"
#include "pmd/rail.hpp"

namespace railyard::ib {
namespace {

// One queue pair fills HDR's 200 Gbit/s, but its reads do not fill NDR's 400.
constexpr unsigned queue_pair_gbits = 200;

/// Gives 0 unless the file begins with a number.
unsigned number_in(const std::filesystem::path& file) {
  unsigned number = 0;
  InputFile(file) >> number;
  return number;
}

/// Gives 0 unless the interface is a bond that spreads its flows.
unsigned sending_members(const std::filesystem::path& interface) {
  std::string mode;
  InputFile(interface / "bonding/mode") >> mode;
  if (mode == "balance-xor") {
    InputFile names(interface / "bonding/slaves");
    return static_cast<unsigned>(std::distance(std::istream_iterator<std::string>(names), {}));
  }
  return mode == "802.3ad" ? number_in(interface / "bonding/ad_num_ports") : 0;
}

unsigned members_beneath(const std::filesystem::path& interface) {
  unsigned members = std::max(sending_members(interface), 1U);
  // A VLAN's folder has a link to the interface beneath it.
  std::error_code error;
  for (std::filesystem::directory_iterator entry(interface, error); entry != end(entry);
       entry.increment(error)) {
    if (entry->path().filename().string().starts_with("lower_")) {
      members = std::max(members, sending_members(entry->path()));
    }
  }
  return members;
}

}  // namespace

LinkWidth LinkWidth::read(const std::filesystem::path& port,
                          const std::filesystem::path& interface) {
  // The file knows speeds that are newer than the libibverbs of most distributions.
  return {.member_gbits = number_in(port / "rate"),
          .members = interface.empty() ? 1 : members_beneath(interface)};
}

unsigned LinkWidth::lanes() const {
  return pmd::lanes_to_fill(member_gbits * members, queue_pair_gbits, members);
}

}  // namespace railyard::ib
