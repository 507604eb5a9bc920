#include "rails/machine_xml.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <memory>
#include <set>
#include <sstream>

#include <expat.h>
#include <hwloc.h>

#include "base/errors.hpp"
#include "base/file.hpp"
#include "base/text.hpp"
#include "base/units.hpp"

namespace railyard::topo {
namespace {

constexpr std::size_t max_xml_bytes = 16 * mib;
constexpr std::size_t max_xml_depth = 128;
constexpr std::size_t max_parts = 8192;
constexpr std::size_t max_gpus = 256;
constexpr unsigned max_numa_nodes = 1024;  // as in Linux
constexpr unsigned max_numa_distance = 255;
constexpr unsigned newest_format = 3;
constexpr std::string_view export_advice = "make the file with `lstopo FILE.xml`";

std::uint64_t current_line(XML_Parser parser) {
#if XML_MAJOR_VERSION > 2 || XML_MINOR_VERSION >= 9
  return XML_GetCurrentLineNumber64(parser);
#else
  return XML_GetCurrentLineNumber(parser);
#endif
}

class Attributes {
 public:
  explicit Attributes(const XML_Char** pairs) : pairs_(pairs) {}

  /// An attribute that is absent is empty.
  std::string_view operator[](std::string_view name) const {
    for (const XML_Char** pair = pairs_; *pair != nullptr; pair += 2) {
      if (name == pair[0]) {
        return trim(pair[1]);
      }
    }
    return {};
  }

 private:
  const XML_Char** pairs_;
};

/// Gives 0 for what is no number.
double decimal(std::string_view text) {
  double value = 0;
  std::from_chars(text.begin(), text.end(), value);
  return std::isfinite(value) ? value : 0;
}

/// Reads a type such as `0302 [10de:2330] [10de:16c1] a1`.
std::optional<PciType> parse_pci_type(std::string_view text) {
  std::istringstream fields{std::string(text)};
  PciType type;
  char bracket = 0;
  char colon = 0;
  fields >> std::hex >> type.class_code >> bracket >> type.vendor >> colon >> type.device;
  return fields && bracket == '[' && colon == ':' ? std::optional(type) : std::nullopt;
}

/// Turns a mask such as `0x0000ff0f` into the list `0-3,8-15`.
std::optional<std::string> parse_cpu_mask(std::string_view mask) {
  // hwloc asserts that no word is missing at either end.
  if (!mask.starts_with("0x") || mask.ends_with(',') || mask.size() > 4 * kib) {
    return std::nullopt;
  }
  const std::unique_ptr<hwloc_bitmap_s, decltype(&::hwloc_bitmap_free)> set(::hwloc_bitmap_alloc(),
                                                                            ::hwloc_bitmap_free);
  if (!set || ::hwloc_bitmap_sscanf(set.get(), std::string(mask).c_str()) != 0) {
    return std::nullopt;
  }
  const int length = ::hwloc_bitmap_list_snprintf(nullptr, 0, set.get());
  std::string list(static_cast<std::size_t>(std::max(length, 0)), '\0');
  ::hwloc_bitmap_list_snprintf(list.data(), list.size() + 1, set.get());
  return list;
}

class XmlReader {
 public:
  Result<Machine> read(std::string_view xml) {
    if (!parser_) {
      return Error(Errc::no_memory);
    }
    XML_SetUserData(parser_.get(), this);
    XML_SetElementHandler(
        parser_.get(),
        [](void* self, const XML_Char* name, const XML_Char** attributes) {
          static_cast<XmlReader*>(self)->open(name, Attributes(attributes));
        },
        [](void* self, const XML_Char*) { static_cast<XmlReader*>(self)->close(); });
    XML_SetCharacterDataHandler(parser_.get(), [](void* self, const XML_Char* text, int size) {
      static_cast<XmlReader*>(self)->add_text({text, static_cast<std::size_t>(size)});
    });
    // Entities would let a small file grow without limit.
    XML_SetEntityDeclHandler(parser_.get(), [](void* self, auto...) {
      static_cast<XmlReader*>(self)->refuse("it declares an entity, which hwloc never does");
    });
    if (XML_Parse(parser_.get(), xml.data(), static_cast<int>(xml.size()), 1) != XML_STATUS_OK) {
      refuse(fmt::format("malformed XML ({})", XML_ErrorString(XML_GetErrorCode(parser_.get()))));
    } else if (machine_.parts.empty()) {
      refuse("the topology has no Machine object");
    }
    if (!fault_.empty()) {
      return Error(Errc::invalid_argument, fault_);
    }
    read_latencies();
    machine_.index();
    return std::move(machine_);
  }

 private:
  enum class Role : std::uint8_t { ignored, part, distances, indexes, values, latencies };
  struct Element {
    Role role = Role::ignored;
    PartId part = 0;  ///< the innermost that is open
  };
  /// A table of the first format, whose values are multiples of `base`.
  struct LatencyTable {
    double base = 0;
    std::vector<double> values{};
  };

  void refuse(std::string_view reason) {
    if (fault_.empty()) {
      fault_ = fmt::format("line {}: {}", current_line(parser_.get()), reason);
      XML_StopParser(parser_.get(), XML_FALSE);
    }
  }

  void open(std::string_view name, const Attributes& attributes) {
    const Element outer = open_.empty() ? Element{} : open_.back();
    Element element{.part = outer.part};
    if (open_.empty() && name != "topology") {
      refuse(fmt::format("not an hwloc topology: it starts with the element {}", quote(name)));
    } else if (open_.empty()) {
      read_format(attributes["version"]);
    } else if (open_.size() == max_xml_depth) {
      refuse(fmt::format("elements nest more than {} deep", max_xml_depth));
    } else if (name == "object") {
      if (std::optional<Part> part = read_object(attributes, outer.part)) {
        element = {Role::part, add(std::move(*part), outer.part)};
      }
    } else if (name == "info" && outer.role == Role::part && attributes["name"] == "PCIDevice") {
      machine_.parts[outer.part].model = attributes["value"];
    } else if (name == "distances2" && holds_numa_latencies(attributes)) {
      element.role = Role::distances;
    } else if (outer.role == Role::distances && (name == "indexes" || name == "u64values")) {
      element.role = name == "indexes" ? Role::indexes : Role::values;
    } else if (name == "distances" && format_ == 1) {
      element.role = Role::latencies;
      latency_tables_.push_back({decimal(attributes["latency_base"])});
    } else if (name == "latency" && outer.role == Role::latencies) {
      latency_tables_.back().values.push_back(decimal(attributes["value"]));
    }
    open_.push_back(element);
  }

  /// The first format has no version.
  void read_format(std::string_view version) {
    const auto major = version.empty()
                           ? Result<std::uint64_t>(1U)
                           : parse_number(version.substr(0, version.find('.')), 1, newest_format);
    format_ = major.value_or(1);
    if (!major) {
      refuse(fmt::format("its format is version {}, and only 1 to {} can be read", quote(version),
                         newest_format));
    }
  }

  void add_text(std::string_view text) {
    if (open_.back().role == Role::indexes) {
      indexes_ << text;
    } else if (open_.back().role == Role::values) {
      values_ << text;
    }
  }

  void close() {
    add_text(" ");
    const Element element = open_.back();
    open_.pop_back();
    if (element.role == Role::distances) {
      read_distances();
    } else if (element.role == Role::part && element.part + 1 == machine_.parts.size()) {
      using enum Part::Kind;
      const Part::Kind kind = machine_.parts.back().kind;
      if (kind == group || kind == host_bridge || kind == bridge || kind == other_device) {
        machine_.parts.pop_back();  // it leads to nothing of interest
      }
    }
  }

  PartId add(Part part, PartId parent) {
    if (machine_.parts.empty() && part.kind != Part::Kind::machine) {
      refuse("the first object is not the Machine");
    } else if (!machine_.parts.empty() && parent == 0 && open_.back().role != Role::part) {
      refuse("an object lies outside the Machine");
    } else if (machine_.parts.size() == max_parts) {
      refuse(fmt::format("more than {} devices, bridges and nodes", max_parts));
    } else if (part.kind == Part::Kind::gpu && ++gpus_ > max_gpus) {
      refuse(fmt::format("more than {} GPUs", max_gpus));
    }
    part.parent = parent;
    machine_.parts.push_back(std::move(part));
    return machine_.parts.size() - 1;
  }

  std::optional<Part> read_object(const Attributes& attributes, PartId parent) {
    const std::string name(attributes["type"]);
    hwloc_obj_type_t type = HWLOC_OBJ_GROUP;  // A type that is newer than this hwloc stays that.
    ::hwloc_type_sscanf(name.c_str(), &type, nullptr, 0);
    if (type == HWLOC_OBJ_MACHINE || name == "System") {
      return Part{.kind = machine_.parts.empty() ? Part::Kind::machine : Part::Kind::group};
    }
    if (type == HWLOC_OBJ_PACKAGE) {
      const auto number = parse_number(attributes["os_index"], 0, INT32_MAX);
      return Part{.kind = Part::Kind::package, .number = number ? static_cast<int>(*number) : -1};
    }
    if (type == HWLOC_OBJ_NUMANODE) {
      return read_numa_node(attributes);
    }
    if (type == HWLOC_OBJ_BRIDGE) {
      const bool host = attributes["bridge_type"].starts_with('0');
      return Part{.kind = host ? Part::Kind::host_bridge : Part::Kind::bridge,
                  .pci = PciAddress::parse(host ? first_address(attributes["bridge_pci"])
                                                : std::string(attributes["pci_busid"]))};
    }
    if (type == HWLOC_OBJ_PCI_DEVICE) {
      return read_pci_device(attributes);
    }
    if (type == HWLOC_OBJ_OS_DEVICE && !machine_.parts.empty()) {
      return read_os_device(attributes, machine_.parts[parent]);
    }
    if (type == HWLOC_OBJ_MEMCACHE && parent != 0) {
      return std::nullopt;  // its NUMA node serves the CPUs above it
    }
    if (name.empty()) {
      refuse("an object has no type");
    }
    return Part{.kind = Part::Kind::group};
  }

  /// Turns a range of buses such as `0000:[44-54]` into the address `0000:44:00.0`.
  static std::string first_address(std::string_view buses) {
    std::string address(buses.substr(0, buses.find('-')));
    std::erase(address, '[');
    return address + ":00.0";
  }

  Part read_numa_node(const Attributes& attributes) {
    const auto number = parse_number(attributes["os_index"], 0, max_numa_nodes - 1);
    Part node{.kind = Part::Kind::numa_node,
              .number = static_cast<int>(number.value_or(0)),
              .cpus = parse_cpu_mask(attributes["cpuset"])};
    if (!number) {
      refuse(fmt::format("a NUMA node's os_index is {}, not a number below {}",
                         quote(attributes["os_index"]), max_numa_nodes));
    } else if (!numa_numbers_.insert(node.number).second) {
      refuse(fmt::format("NUMA node {} appears twice", node.number));
    }
    return node;
  }

  Part read_pci_device(const Attributes& attributes) {
    const auto address = PciAddress::parse(attributes["pci_busid"]);
    const auto type = parse_pci_type(attributes["pci_type"]);
    Part device{.kind = Part::Kind::other_device, .pci = address, .type = type.value_or(PciType{})};
    device.link_gb_per_s = decimal(attributes["pci_link_speed"]);
    if (!address) {
      refuse(fmt::format("pci_busid {} is not a PCI address", quote(attributes["pci_busid"])));
    } else if (!type) {
      refuse(
          fmt::format("pci_type {} is not CLASS [VENDOR:DEVICE]", quote(attributes["pci_type"])));
    } else if (type->is_gpu(*address)) {
      device.kind = Part::Kind::gpu;
    } else if (type->is_nic()) {
      device.kind = Part::Kind::nic;
    }
    return device;
  }

  /// An OS device gives its name to the PCI device above it, or else is a NIC of its own.
  std::optional<Part> read_os_device(const Attributes& attributes, Part& above) const {
    const std::uint64_t type = parse_number(attributes["osdev_type"], 0, UINT32_MAX).value_or(0);
    // The third format made flags of an enumeration. The earlier ones list Atos's BXI as an RDMA
    // device, which it is not.
    const bool rdma =
        format_ >= 3 ? (type & 32U) != 0 : type == 3 && attributes["subtype"] != "BXI";
    const bool network = format_ >= 3 ? (type & 16U) != 0 : type == 2 || type == 3;
    if (!rdma && !network) {
      return std::nullopt;
    }
    Part own{.kind = Part::Kind::nic};
    const bool names_above = above.kind == Part::Kind::nic || above.kind == Part::Kind::gpu ||
                             above.kind == Part::Kind::other_device;
    Part& nic = names_above ? above : own;
    (rdma ? nic.rdma_devices : nic.interfaces).emplace_back(attributes["name"]);
    if (nic.kind == Part::Kind::other_device) {
      nic.kind = Part::Kind::nic;
    }
    return names_above ? std::nullopt : std::optional(std::move(own));
  }

  [[nodiscard]] bool holds_numa_latencies(const Attributes& attributes) const {
    const std::string_view name = attributes["name"];
    const bool latency =
        name.empty() ? (parse_number(attributes["kind"], 0, UINT32_MAX).value_or(0) & 4U) != 0
                     : name == "NUMALatency";
    return latency && attributes["type"] == "NUMANode" && attributes["indexing"] == "os" &&
           machine_.numa_distances.empty();
  }

  void read_distances() {
    std::vector<int> nodes;
    for (int node = 0; nodes.size() < max_numa_nodes && indexes_ >> node;) {
      nodes.push_back(node);
    }
    for (const int from : nodes) {
      for (const int to : nodes) {
        unsigned distance = 0;
        if (!(values_ >> distance)) {
          refuse("the table of NUMA distances is incomplete");
          return;
        }
        machine_.numa_distances[from][to] = std::min(distance, max_numa_distance);
      }
    }
  }

  /// The first format does not say what a table is of. As in hwloc, one of the right size is taken
  /// for that of the NUMA nodes, in the order of the file.
  void read_latencies() {
    std::vector<int> nodes;
    for (const Part& part : machine_.parts) {
      if (part.kind == Part::Kind::numa_node) {
        nodes.push_back(part.number);
      }
    }
    const auto table = std::ranges::find(latency_tables_, nodes.size() * nodes.size(),
                                         [](const LatencyTable& one) { return one.values.size(); });
    for (std::size_t cell = 0; table != latency_tables_.end() && cell < table->values.size();
         ++cell) {
      const double distance =
          std::clamp<double>(table->values[cell] * table->base, 0, max_numa_distance);
      machine_.numa_distances[nodes[cell / nodes.size()]][nodes[cell % nodes.size()]] =
          static_cast<unsigned>(std::lround(distance));
    }
  }

  std::unique_ptr<XML_ParserStruct, decltype(&XML_ParserFree)> parser_{XML_ParserCreate(nullptr),
                                                                       XML_ParserFree};
  Machine machine_;
  std::uint64_t format_ = 1;
  std::vector<Element> open_;
  std::set<int> numa_numbers_;
  std::size_t gpus_ = 0;
  std::stringstream indexes_;
  std::stringstream values_;
  std::vector<LatencyTable> latency_tables_;
  std::string fault_;
};

}  // namespace

Result<Machine> parse_machine_xml(std::string_view xml) { return XmlReader().read(xml); }

Result<Machine> read_machine_file(const std::string& path) {
  const auto refusal = [&](std::string_view reason) {
    return fail(Errc::invalid_argument, "topology file {}{}; {}", quote(path), reason,
                export_advice);
  };
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) {
    return system_error("read the topology file " + quote(path));
  }
  if (!S_ISREG(status.st_mode)) {  // a FIFO would block
    return refusal(S_ISDIR(status.st_mode) ? " is a directory" : " is not a regular file");
  }
  const auto size = static_cast<std::size_t>(status.st_size);
  if (size > max_xml_bytes) {
    return refusal(" is larger than " + format_size(max_xml_bytes));
  }
  const auto xml = size == 0 ? Result<std::string>() : read_small_file(path, size);
  if (!xml) {
    return xml.error();
  }
  if (xml->find_first_not_of(" \t\r\n") == std::string::npos) {
    return refusal(" is empty");
  }
  auto machine = parse_machine_xml(*xml);
  return machine ? std::move(machine) : refusal(fmt::format(", {}", machine.error().detail()));
}

}  // namespace railyard::topo
