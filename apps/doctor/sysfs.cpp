#include <algorithm>

#include "base/file.hpp"
#include "base/text.hpp"
#include "base/units.hpp"
#include "doctor/gather.hpp"

namespace railyard::doctor {

std::string text_in(const std::filesystem::path& file) {
  const std::string text = read_small_file(file, 4 * kib).value_or("");
  return std::string(trim(std::string_view(text).substr(0, text.find('\n'))));
}

std::size_t number_in(const std::filesystem::path& file) {
  return parse_number(text_in(file), 0, SIZE_MAX).value_or(0);
}

std::vector<std::string> names_in(const std::filesystem::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error); !error && entry != end(entry);
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  std::ranges::sort(names);
  return names;
}

}  // namespace railyard::doctor
