#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <railyard/result.hpp>

namespace railyard::apps {

/// An immutable JSON value. It keeps nlohmann-json, which is slow to compile, in one file.
class Json {
 public:
  using Field = std::pair<std::string_view, Json>;

  Json(std::string_view text);
  Json(const std::string& text) : Json(std::string_view(text)) {}
  Json(bool truth);
  Json(double number);
  Json(std::uint64_t number);
  Json(unsigned number) : Json(std::uint64_t{number}) {}
  Json(const char*) = delete;  // would be taken for a bool

  /// Fields keep their order.
  static Json object(const std::vector<Field>& fields);
  static Json array(const std::vector<Json>& items);
  static Result<Json> parse(std::string_view text);

  // Reading never fails: what is missing or of another type is null, empty or zero.
  Json operator[](std::string_view name) const;
  [[nodiscard]] std::vector<Json> items() const;
  [[nodiscard]] std::uint64_t number() const;
  /// A string without its quotes, or any other value as JSON.
  [[nodiscard]] std::string text() const;

  /// On one line.
  [[nodiscard]] std::string dump() const;

 private:
  struct Value;
  explicit Json(Value value);

  std::shared_ptr<const Value> value_;
};

}  // namespace railyard::apps
