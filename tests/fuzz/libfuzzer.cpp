// libFuzzer's entry points. `--target=NAME` chooses the target, whose samples are added to the
// folder `--corpus=FOLDER`. libFuzzer ignores flags with two dashes.

#include <filesystem>
#include <fstream>

#include <fmt/core.h>

#include "fuzz/target.hpp"

namespace {

using namespace railyard;
using test::fuzz::Target;

const Target* chosen = nullptr;

std::string_view flag_value(std::span<char* const> arguments, std::string_view flag) {
  for (const std::string_view argument : arguments) {
    if (argument.starts_with(flag)) {
      return argument.substr(flag.size());
    }
  }
  return {};
}

void write_samples(const std::filesystem::path& folder) {
  unsigned count = 0;
  for (const Buffer& sample : chosen->samples()) {
    std::ofstream(folder / fmt::format("sample-{}", ++count)) << as_text(sample);
  }
}

}  // namespace

// NOLINTBEGIN(*-identifier-naming, *-non-const-parameter): libFuzzer declares them
extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  const std::span arguments(*argv, static_cast<std::size_t>(*argc));
  const std::string_view name = flag_value(arguments, "--target=");
  for (const Target* const target : test::fuzz::targets) {
    if (name.empty()) {
      fmt::print("{}\n", target->name);
    }
    chosen = target->name == name ? target : chosen;
  }
  if (chosen == nullptr) {
    std::exit(name.empty() ? 0 : 2);
  }
  if (const std::string_view corpus = flag_value(arguments, "--corpus="); !corpus.empty()) {
    write_samples(corpus);
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  chosen->run(std::as_bytes(std::span(data, size)));
  return 0;
}
// NOLINTEND(*-identifier-naming, *-non-const-parameter)
