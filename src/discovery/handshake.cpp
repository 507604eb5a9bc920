#include "discovery/handshake.hpp"

#include <algorithm>

#include "base/errors.hpp"

namespace railyard {
namespace {

// Release 0.1.0 reads 32 bytes where a hello now has only the exchange.
using HelloPadding = std::array<std::byte, 24>;

/// Both sides give the same words, since one may send them to the other.
Error no_common_version(Side side, VersionRange ours, VersionRange theirs) {
  const auto describe = [](std::string_view release, VersionRange versions) {
    return fmt::format("{} (protocol versions {} to {})", release, versions.oldest,
                       versions.newest);
  };
  const std::string own = describe("Railyard " RAILYARD_RELEASE, ours);
  const std::string other =
      describe(theirs.newest == 1 ? "Railyard 0.1.0" : "another release", theirs);
  return fail(Errc::incompatible,
              "the listening node runs {}, and the connecting node {}; upgrade the older",
              side == Side::listener ? own : other, side == Side::listener ? other : own);
}

Digest key_proof(const Digest& key, Side prover, const Digest& secret) {
  return authenticate(key, prover == Side::dialler ? "dialler" : "listener", {secret});
}

}  // namespace

Buffer encode_refusal(const Error& reason) {
  return Encoder()
      .put(ControlType::refusal)
      .put(reason.code())
      .append(as_bytes(reason.detail()))
      .take();
}

Buffer Hello::encode() const {
  Encoder hello;
  hello.put(ControlType::hello).put(versions).put(static_cast<std::uint8_t>(has_key));
  return hello.put(resumes).put(HelloPadding{}).take();
}

Result<Hello> Hello::decode(Bytes message) {
  Decoder decoder(message);
  const auto type = decoder.get<ControlType>();
  const Hello hello{.versions = decoder.get<VersionRange>(),
                    .has_key = decoder.get<std::uint8_t>() != 0,
                    .resumes = decoder.get<std::uint64_t>()};
  if (!decoder.ok() || type != ControlType::hello) {
    return fail(Errc::protocol, "it does not speak Railyard's protocol");
  }
  return hello;
}

Result<Hello> Handshake::on_hello(Bytes message) {
  auto theirs = Hello::decode(message);
  if (!theirs) {
    return theirs;
  }
  const std::uint16_t newest = std::min(theirs->versions.newest, own_.versions.newest);
  if (newest < std::max(theirs->versions.oldest, own_.versions.oldest)) {
    return no_common_version(side_, own_.versions, theirs->versions);
  }
  if (theirs->has_key != own_.has_key) {
    return fail(Errc::auth_failed, "{}; give both the same key file, or both --no-auth",
                theirs->has_key ? "it needs a cluster key, and this node runs with --no-auth"
                                : "it runs with --no-auth, and this node needs a cluster key");
  }
  // The hello of an attempt to resume may be anyone's, and changes nothing.
  version_ = exchange_ == 0 ? newest : version_;
  return theirs;
}

std::vector<Digest> Handshake::tls_keys(std::span<const Digest> keys, Bytes their_hello) const {
  const Buffer own_hello = hello();
  const Bytes diallers = side_ == Side::dialler ? Bytes(own_hello) : their_hello;
  const Bytes listeners = side_ == Side::dialler ? their_hello : Bytes(own_hello);
  std::vector<Digest> bound(keys.begin(), keys.end());
  bound.resize(std::max<std::size_t>(bound.size(), 1));
  for (Digest& key : bound) {
    key = authenticate(key, "psk", {diallers, listeners});
  }
  return bound;
}

void Handshake::finish(const Digest& secret) {
  secret_ = secret;
  exchange_ = load<std::uint64_t>(authenticate(secret, "name", {}).data()) | 1U;
  own_.resumes = exchange_;
}

Buffer Handshake::prove(const ClusterKeys& keys) const {
  Encoder proofs;
  for (const Digest& key : keys) {
    proofs.put(key_proof(key, side_, secret_));
  }
  return proofs.take();
}

bool Handshake::proves_any(Bytes proofs, const ClusterKeys& keys) const {
  const Side prover = side_ == Side::dialler ? Side::listener : Side::dialler;
  for (const Digest& key : keys) {
    const Digest expected = key_proof(key, prover, secret_);
    for (Decoder shown(proofs); shown.ok();) {
      if (same_secret(shown.take(sizeof expected), expected)) {
        return true;
      }
    }
  }
  return false;
}

}  // namespace railyard
