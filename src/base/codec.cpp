#include "base/codec.hpp"

namespace railyard {

Encoder& Encoder::append(Bytes bytes) {
  buffer_.insert(buffer_.end(), bytes.begin(), bytes.end());
  return *this;
}

}  // namespace railyard
