#include "config/config_file.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <sstream>

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include "base/errors.hpp"
#include "base/file.hpp"
#include "base/text.hpp"
#include "base/units.hpp"

namespace railyard {
namespace {

constexpr std::size_t largest_file = 256 * kib;
// After a stray comma yaml-cpp finds empty documents for ever.
constexpr int most_documents = 8;

/// Takes the parser's events, and not its tree, so as to stop at the first one that is out of
/// place: nothing is nested or expanded before it is refused.
class EntryReader final : public YAML::EventHandler {
 public:
  std::vector<ConfigEntry> entries;

  void OnDocumentStart(const YAML::Mark& mark) override {
    require(++documents_ <= most_documents, mark, not_a_map);
  }
  void OnDocumentEnd() override {}

  void OnNull(const YAML::Mark& mark, YAML::anchor_t /*anchor*/) override {
    require(place_ != Place::name, mark, not_a_map);
    require(place_ != Place::list, mark, "a list has an empty item; remove it");
    place_ = place_ == Place::value ? Place::name : place_;
  }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    require(anchored_.contains(anchor), mark, not_plain);
    OnScalar(mark, {}, YAML::NullAnchor, anchored_.at(anchor));
  }
  void OnScalar(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                const std::string& text) override {
    require(place_ != Place::outside, mark, not_a_map);
    require((size_ += text.size()) <= largest_file, mark, "aliases make it too large; remove them");
    if (anchor != YAML::NullAnchor) {
      anchored_[anchor] = text;
    }
    if (place_ == Place::name) {
      entries.push_back({.name = text, .line = mark.line + 1});
      place_ = Place::value;
    } else {
      entries.back().items.push_back(text);
      place_ = place_ == Place::value ? Place::name : place_;
    }
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& /*tag*/,
                       YAML::anchor_t /*anchor*/, YAML::EmitterStyle::value style) override {
    require(place_ == Place::value, mark, place_ == Place::list ? not_plain : not_a_map);
    in_brackets_ = style == YAML::EmitterStyle::Flow;
    entries.back().is_list = true;
    place_ = Place::list;
  }
  void OnSequenceEnd() override { place_ = Place::name; }

  void OnMapStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t /*anchor*/,
                  YAML::EmitterStyle::value /*style*/) override {
    require(place_ != Place::list || !in_brackets_, mark,
            "a list holds plain values only; is its `]` missing?");
    require(place_ == Place::outside, mark, is_lnetctl_section() ? from_lnetctl : not_plain);
    require(entries.empty(), mark, "more than one YAML document; remove the `---` between them");
    place_ = Place::name;
  }
  void OnMapEnd() override { place_ = Place::outside; }

  struct Misplaced : YAML::Exception {
    using YAML::Exception::Exception;
  };

 private:
  enum class Place : std::uint8_t { outside, name, value, list };

  static constexpr const char* not_a_map = "expected lines like `peer-timeout: 10s`";
  static constexpr const char* not_plain =
      "settings are not nested; give each one plain value, as in `peer-timeout: 10s`";
  static constexpr const char* from_lnetctl =
      "settings are not nested, so a file of lnetctl's cannot be used; give its nets as in "
      "`net: tcp0(eth0),o2ib0(ib0)`, and leave out the rest";

  [[nodiscard]] bool is_lnetctl_section() const {
    constexpr auto sections = std::to_array<std::string_view>(
        {"net", "ip2nets", "peer", "route", "routing", "buffers", "global", "numa", "udsp"});
    return !entries.empty() && std::ranges::count(sections, entries.back().name) != 0;
  }

  static void require(bool condition, const YAML::Mark& mark, const char* complaint) {
    if (!condition) {
      throw Misplaced(mark, complaint);
    }
  }

  Place place_ = Place::outside;
  bool in_brackets_ = false;  ///< of the latest list
  int documents_ = 0;
  std::size_t size_ = 0;
  std::map<YAML::anchor_t, std::string> anchored_;
};

/// YAML also ends a line with a lone CR. yaml-cpp does not, so a comment would swallow the file.
std::string with_line_feeds(std::string text) {
  const bool is_utf16 = text.find('\0') != std::string::npos;
  for (std::size_t index = 0; index < text.size() && !is_utf16; ++index) {
    if (text[index] == '\r' && text[index + 1] != '\n') {
      text[index] = '\n';
    }
  }
  return text;
}

/// Looks for what a copy from a web page brings along, and the parser's message would not name.
Status check_for_pasting(std::string_view text, const std::string& path) {
  for (int number = 1; const std::string_view line : split(text, '\n')) {
    if (line.starts_with("```")) {
      return fail(Errc::bad_config, "{}:{}: this is a Markdown fence; remove it", printable(path),
                  number);
    }
    if (line.find("\u00a0") < line.find('#')) {
      return fail(Errc::bad_config, "{}:{}: this line has a no-break space; type a plain one",
                  printable(path), number);
    }
    ++number;
  }
  return {};
}

Result<std::vector<ConfigEntry>> parse_entries(const std::string& text, const std::string& path) {
  std::istringstream stream(with_line_feeds(text));
  EntryReader reader;
  try {
    for (YAML::Parser parser(stream); parser.HandleNextDocument(reader);) {
    }
  } catch (const EntryReader::Misplaced& error) {
    return fail(Errc::bad_config, "{}:{}: {}", printable(path), error.mark.line + 1, error.msg);
  } catch (const YAML::Exception& error) {
    return fail(
        Errc::bad_config,
        "{}:{}: not valid YAML ({}); indent with spaces, and put quotes around a value that "
        "begins with a bracket or has ': '",
        printable(path), error.mark.line + 1, printable(error.msg));
  }
  return std::move(reader.entries);
}

/// Left to itself, yaml-cpp writes a CR as it is.
void emit_value(YAML::Emitter& out, const std::string& text) {
  if (text.find('\r') != std::string::npos) {
    out << YAML::DoubleQuoted;
  }
  out << text;
}

}  // namespace

Result<std::vector<ConfigEntry>> read_config_file(const std::string& path) {
  const auto text = read_small_file(path, largest_file);
  if (!text) {
    return fail(Errc::bad_config, "config: {}; check the path", text.error().detail());
  }
  auto entries = parse_entries(*text, path);
  if (const Status typed = entries ? Status() : check_for_pasting(*text, path); !typed) {
    return typed.error();
  }
  return entries;
}

bool survives_formatting(const ConfigEntry& entry) {
  const auto read = parse_entries(format_config_file({entry}), "");
  return read && read->size() == 1 && read->front().items == entry.items;
}

std::string format_config_file(const std::vector<ConfigEntry>& entries) {
  YAML::Emitter out;
  out << YAML::BeginMap;
  for (const ConfigEntry& entry : entries) {
    out << entry.name;
    if (entry.is_list) {
      out << YAML::BeginSeq;
      for (const std::string& item : entry.items) {
        emit_value(out, item);
      }
      out << YAML::EndSeq;
    } else {
      emit_value(out, entry.items.front());
    }
  }
  out << YAML::EndMap;
  return std::string(out.c_str()) + '\n';
}

}  // namespace railyard
