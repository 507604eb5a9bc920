#include "common/json.hpp"

#include <nlohmann/json.hpp>

#include "base/errors.hpp"
#include "base/text.hpp"

namespace railyard::apps {

using Tree = nlohmann::ordered_json;

struct Json::Value {  // NOLINT(bugprone-exception-escape): Tree's destructor may allocate
  Tree tree;
};

Json::Json(Value value) : value_(std::make_shared<const Value>(std::move(value))) {}
Json::Json(std::string_view text) : Json(Value{text}) {}
Json::Json(bool truth) : Json(Value{truth}) {}
Json::Json(double number) : Json(Value{number}) {}
Json::Json(std::uint64_t number) : Json(Value{number}) {}

Json Json::object(const std::vector<Field>& fields) {
  Value value{Tree::object()};
  for (const auto& [name, field] : fields) {
    value.tree[std::string(name)] = field.value_->tree;
  }
  return Json(std::move(value));
}

Json Json::array(const std::vector<Json>& items) {
  Value value{Tree::array()};
  for (const Json& item : items) {
    value.tree.push_back(item.value_->tree);
  }
  return Json(std::move(value));
}

Result<Json> Json::parse(std::string_view text) {
  Value value{Tree::parse(text, nullptr, /*allow_exceptions=*/false)};
  if (value.tree.is_discarded()) {
    return fail(Errc::protocol, "{} is not JSON", quote(text));
  }
  return Json(std::move(value));
}

Json Json::operator[](std::string_view name) const {
  const auto field = value_->tree.find(std::string(name));
  return Json(Value{field == value_->tree.end() ? Tree() : *field});
}

std::vector<Json> Json::items() const {
  std::vector<Json> items;
  if (value_->tree.is_array()) {
    for (const Tree& item : value_->tree) {
      items.push_back(Json(Value{item}));
    }
  }
  return items;
}

std::uint64_t Json::number() const {
  return value_->tree.is_number_unsigned() ? value_->tree.get<std::uint64_t>() : 0;
}

std::string Json::text() const {
  return value_->tree.is_string() ? value_->tree.get<std::string>() : dump();
}

std::string Json::dump() const {
  // Names come from peers, and need not be UTF-8.
  return value_->tree.dump(-1, ' ', /*ensure_ascii=*/true, Tree::error_handler_t::replace);
}

}  // namespace railyard::apps
