#include "discovery/handshake.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "base/random.hpp"

namespace railyard {
namespace {

Error malformed() { return {Errc::protocol, "it does not speak Railyard's protocol"}; }

Digest proof_mac(const Digest& secret, Side prover, Bytes node_info) {
  return authenticate(secret, prover == Side::dialler ? "dialler" : "listener", {node_info});
}

}  // namespace

Buffer encode_refusal(const Error& reason) {
  return Encoder()
      .put(ControlType::refusal)
      .put(reason.code())
      .append(as_bytes(reason.detail()))
      .take();
}

Handshake::Handshake(Side side, ClusterKeys keys, VersionRange versions)
    : side_(side), keys_(std::move(keys)), versions_(versions) {
  hello_ = Encoder()
               .put(ControlType::hello)
               .put(versions)
               .put(static_cast<std::uint8_t>(!keys_.empty()))
               .put(random_value<Digest>())
               .take();
}

Status Handshake::on_hello(Bytes message) {
  Decoder decoder(message);
  const auto type = decoder.get<ControlType>();
  const auto theirs = decoder.get<VersionRange>();
  const bool has_key = decoder.get<std::uint8_t>() != 0;
  decoder.get<Digest>();
  if (!decoder.ok() || type != ControlType::hello) {
    return malformed();
  }
  const std::uint16_t newest = std::min(theirs.newest, versions_.newest);
  if (newest < std::max(theirs.oldest, versions_.oldest)) {
    return fail(Errc::incompatible,
                "it speaks protocol versions {} to {}, and this node {} to {}; upgrade the older",
                theirs.oldest, theirs.newest, versions_.oldest, versions_.newest);
  }
  if (has_key == keys_.empty()) {
    return fail(Errc::auth_failed, "{}; give both the same key file, or both --no-auth",
                has_key ? "it needs a cluster key, and this node runs with --no-auth"
                        : "it runs with --no-auth, and this node needs a cluster key");
  }
  version_ = newest;
  // The secret covers both hellos whole, so that a changed version range or nonce spoils every
  // proof.
  const bool dialler = side_ == Side::dialler;
  if (dialler || keys_.empty()) {
    keys_.resize(1);
  }
  for (const Digest& key : std::exchange(keys_, {})) {
    possible_secrets_.push_back(
        authenticate(key, "exchange", {dialler ? hello() : message, dialler ? message : hello()}));
  }
  secret_ = possible_secrets_.front();
  return {};
}

Buffer Handshake::proof(const NodeInfo& node_info) const {
  const Buffer encoded = node_info.encode();
  return Encoder()
      .put(ControlType::proof)
      .put(proof_mac(secret_, side_, encoded))
      .append(encoded)
      .take();
}

Result<NodeInfo> Handshake::on_proof(Bytes message) {
  Decoder decoder(message);
  const auto type = decoder.get<ControlType>();
  const auto shown = decoder.get<Digest>();
  if (!decoder.ok() || type != ControlType::proof) {
    return malformed();
  }
  const Side prover = side_ == Side::dialler ? Side::listener : Side::dialler;
  const auto proved = std::ranges::find_if(possible_secrets_, [&](const Digest& secret) {
    return same_secret(shown, proof_mac(secret, prover, decoder.rest()));
  });
  if (proved == possible_secrets_.end()) {
    return Error(Errc::auth_failed);
  }
  secret_ = *proved;
  possible_secrets_ = std::vector<Digest>();
  return NodeInfo::decode(decoder.rest());
}

std::uint64_t Handshake::exchange() const {
  return load<std::uint64_t>(authenticate(secret_, "name", {}).data());
}

ResumeRequest Handshake::request_resume() {
  ++last_attempt_;
  return {exchange(), last_attempt_, authenticate(secret_, "resume", {bytes_of(last_attempt_)})};
}

bool Handshake::accept_resume(const ResumeRequest& request) {
  if (side_ != Side::listener || request.attempt <= last_attempt_ ||
      !same_secret(request.mac, authenticate(secret_, "resume", {bytes_of(request.attempt)}))) {
    return false;
  }
  last_attempt_ = request.attempt;
  return true;
}

Buffer Handshake::resume_answer() const {
  return Encoder()
      .put(ControlType::resumed)
      .put(authenticate(secret_, "resumed", {bytes_of(last_attempt_)}))
      .take();
}

bool Handshake::is_resume_answer(Bytes message) const {
  const Buffer expected = resume_answer();
  return same_secret(message.first(std::min(message.size(), expected.size())), expected);
}

}  // namespace railyard
