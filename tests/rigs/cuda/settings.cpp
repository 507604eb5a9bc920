#include "settings.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>

namespace cuda_stand_in {
namespace {

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  while (!text.empty()) {
    const std::size_t end = std::min(text.find(separator), text.size());
    parts.emplace_back(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return parts;
}

std::uint64_t number_in(std::string_view name, std::string_view text,
                        std::uint64_t most = ~std::uint64_t{0}) {
  std::uint64_t number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end() || number > most) {
    die(std::string(name) + " needs a number up to " + std::to_string(most) + ", not '" +
        std::string(text) + "'");
  }
  return number;
}

std::pair<std::string, Settings::Failure> failure_in(const std::string& rule) {
  const auto parts = split(rule, ':');
  if (parts.size() != 3 && parts.size() != 4) {
    die("fail needs NAME:AFTER:COUNT[:ERROR], not '" + rule + "'");
  }
  const int usual = parts[0] == "nic_map" ? EFAULT : int{CUDA_ERROR_UNKNOWN};
  return {parts[0],
          {number_in("fail", parts[1]), number_in("fail", parts[2]),
           parts.size() == 4 ? static_cast<int>(number_in("fail", parts[3], 999)) : usual}};
}

}  // namespace

Settings::Settings() {
  for (const std::string name : {"gpus", "pci", "dma_buf", "peermem", "ipc", "ordering", "c2c",
                                 "acs", "capturing", "bar1", "seed", "fail"}) {
    std::string variable = "CUDA_STAND_IN_" + name;
    std::ranges::transform(variable, variable.begin(), toupper);
    if (const char* value = std::getenv(variable.c_str())) {
      set(name, value);
    }
  }
}

void Settings::set(std::string_view name, std::string_view value) {
  const std::map<std::string_view, bool*> switches{
      {"dma_buf", &dma_buf}, {"peermem", &peermem}, {"ipc", &ipc},
      {"c2c", &c2c},         {"acs", &acs},         {"capturing", &capturing}};
  if (switches.contains(name)) {
    *switches.at(name) = number_in(name, value, 1) == 1;
  } else if (name == "gpus") {
    gpus = static_cast<int>(number_in(name, value, max_gpus));
  } else if (name == "pci") {
    pci = split(value, ',');
    gpus = std::min(static_cast<int>(pci.size()), max_gpus);
  } else if (name == "ordering" && (value == "none" || value == "owner")) {
    ordered = value == "owner";
  } else if (name == "bar1") {
    bar1 = number_in(name, value);
  } else if (name == "seed") {
    chance.seed(number_in(name, value));
  } else if (name == "fail") {
    failures.clear();
    for (const std::string& rule : split(value, ',')) {
      failures.insert(failure_in(rule));
    }
  } else {
    die("cannot set " + std::string(name) + " to '" + std::string(value) +
        "'; see tests/rigs/cuda/README.md");
  }
}

int Settings::failure_of(std::string_view name) {
  const auto found = failures.find(name);
  if (found == failures.end() || found->second.count == 0) {
    return 0;
  }
  Failure& failure = found->second;
  if (failure.after > 0) {
    --failure.after;
    return 0;
  }
  --failure.count;
  return failure.error;
}

// In capitals, as the driver gives it and sysfs does not.
std::string Settings::pci_address(int device) const {
  const auto index = static_cast<std::size_t>(device);
  std::array<char, 24> usual{};
  std::snprintf(usual.data(), usual.size(), "0000:%02x:00.0", 0xa0 + device);
  std::string address = index < pci.size() ? pci[index] : usual.data();
  std::ranges::transform(address, address.begin(), toupper);
  return address;
}

}  // namespace cuda_stand_in
