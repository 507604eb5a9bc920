#include "memory/key.hpp"

#include "base/errors.hpp"

namespace railyard {

Result<Key> Key::decode(Bytes encoded) {
  if (encoded.size() != encoded_size) {
    // A reference to the constant would make the library export it.
    return fail(Errc::bad_key, "a key is {} bytes, not {}; pass what Key::encoded gave",
                std::size_t{encoded_size}, encoded.size());
  }
  Key key;
  copy_bytes(key.bytes_.data(), encoded);
  const KeyFields fields = fields_of(key);
  if (fields.version != KeyFields::current_version || !allows(Rights::read_write, fields.rights)) {
    return fail(
        Errc::bad_key,
        "these bytes are not a key of version {}; they are damaged, or from a later release",
        KeyFields::current_version);
  }
  return key;
}

std::uint64_t Key::size() const noexcept { return fields_of(*this).size; }

Rights Key::rights() const noexcept { return fields_of(*this).rights; }

}  // namespace railyard
