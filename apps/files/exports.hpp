#pragma once

#include <map>
#include <string>
#include <string_view>

#include <railyard/node.hpp>

#include "base/fd.hpp"
#include "files/copy_end.hpp"

namespace railyard::files {

/// What railyardd serves. Once it is set up, any thread may open files in it.
class Exports {
 public:
  /// `NAME=DIR[,rw]` or `NAME=mem:SIZE`.
  Status add(std::string_view spec);
  /// Gives the memory exports their regions.
  Status allocate(Node& node);

  /// Nothing outside the export can be reached. The result must not outlive this object.
  [[nodiscard]] Result<Location> locate(const Begin& request) const;

 private:
  struct Export {
    /// Empty for memory. Each copy opens it anew, since it may be replaced or mounted over.
    std::string directory{};
    bool writable = false;
    std::size_t memory_size = 0;
    Region region{};
    std::unique_ptr<Memory> memory{};
  };

  static Result<Export> parse_target(std::string_view text);

  std::map<std::string, Export, std::less<>> exports_;
};

}  // namespace railyard::files
