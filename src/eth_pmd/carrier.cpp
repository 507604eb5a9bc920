#include "eth_pmd/carrier.hpp"

#include "base/random.hpp"
#include "eth_pmd/settings.hpp"

namespace railyard::eth {
namespace {

constexpr Duration first_repeat = std::chrono::milliseconds(8);
constexpr Duration arp_timeout = std::chrono::seconds(3);  // the same as the kernel's
constexpr Duration between_looks_at_arp = std::chrono::milliseconds(1);

}  // namespace

class LaneMaker::Carrier final : public pmd::Carrier {
 public:
  Carrier(pmd::Request& request, LaneMaker& maker, const Way& way)
      : pmd::Carrier(request), maker_(maker), nic_(*maker.nic_), way_(way) {
    key = (random_value<LaneKey>() * pmd::max_lanes_per_pair + request.route().lane_index) << 1U;
  }

  Status start() override {
    begin();
    return {};
  }

  void on_answer(const Headers& headers, Bytes payload) {
    const auto offer = pmd::decode_offer<Terms>(payload);
    if (!offer) {
      request_.finish(offer.error());
      return;
    }
    // The answer may have come by another router than this rail's gateway.
    const HeaderTemplate to_peer =
        header_template(hop().value_or(headers.ethernet.src_addr), headers.from_slot);
    request_.finish(maker_.make_lane(to_peer, offer->terms, request_.route().keys), offer->ticket);
  }

 private:
  void begin() {
    const bool sent = send();
    if (!sent) {
      ask_for_hop();
      await_hop();
    }
    request_.repeat(first_repeat, [this, sent, limit = request_.loop().now() + arp_timeout] {
      ask_for_hop();  // If a try went unanswered, the address may have moved to another MAC.
      return send() || sent || request_.loop().now() < limit
                 ? Status()
                 : fail(
                       Errc::unreachable,
                       "{} does not answer ARP on {}; check the cable, and ip and gateway in --net",
                       to_string(way_.next_hop), nic_.ethdev().name);
    });
  }

  [[nodiscard]] bool is_local() const { return way_.peer == nic_.endpoint().ip; }

  [[nodiscard]] std::optional<rte_ether_addr> hop() const {
    return is_local() ? nic_.endpoint().mac : maker_.arp_.find(way_.next_hop);
  }

  void ask_for_hop() const {
    if (!is_local()) {
      maker_.arp_.ask(way_.next_hop, request_.loop().now());
    }
  }

  void await_hop() {
    look_ = request_.loop().after(between_looks_at_arp, [this] { hop() ? begin() : await_hop(); });
  }

  [[nodiscard]] HeaderTemplate header_template(const rte_ether_addr& mac,
                                               WorkerSlot peers_slot) const {
    const WorkerSlot slot = static_cast<const Port&>(*request_.port()).slot();
    return {nic_.endpoint(), slot, {mac, way_.peer}, peers_slot, other_end(*key)};
  }

  /// False if the next hop's MAC address is not known.
  [[nodiscard]] bool send() const {
    const auto mac = hop();
    if (mac) {
      nic_.post(header_template(*mac, 0), Type::connect, maker_.offer(request_.ticket()),
                connect_size);
    }
    return mac.has_value();
  }

  LaneMaker& maker_;
  Nic& nic_;
  Way way_;
  Subscription look_;
};

Status LaneMaker::add_carrier(pmd::Request& request, const Way& way) {
  return request.add_carrier<Carrier>(*this, way);
}

bool LaneMaker::on_answer(const Headers& headers, Bytes payload) {
  auto* const carrier = handshakes_.find<Carrier>(headers.lane);
  if (carrier != nullptr) {
    carrier->on_answer(headers, payload);
  }
  return carrier != nullptr;
}

void LaneMaker::on_connect(const Headers& headers, Bytes payload) {
  const auto offer = pmd::decode_offer<Terms>(payload);
  // A key with its lowest bit clear might be that of one of this rail's own requests.
  if (!offer || payload.size() < connect_size || headers.lane % 2 == 0) {
    nic_->count_damaged();
  } else if (const Answer* const accepted = offers_.find(headers.lane)) {
    send(*accepted);
  } else if (const Answer* const refused = refusals_.find(headers.lane)) {
    send(*refused);
  } else if (!find_lane(headers.lane)) {
    const Status status = handshakes_.accept(offer->ticket, [&](const pmd::Admission& admission) {
      return accept(headers, offer->terms, admission);
    });
    if (!status) {
      Headers request = headers;
      request.to_slot = 0;
      send(refusals_.add(headers.lane, {HeaderTemplate::reply_to(request),
                                        pmd::encode_refusal(status.error(), connect_size)}));
    }
  }
}

pmd::MadeLane LaneMaker::accept(Headers request, const Terms& peers,
                                const pmd::Admission& admission) {
  request.to_slot = static_cast<const Port&>(*admission.port).slot();
  Answer& answer =
      offers_.add(request.lane, {HeaderTemplate::reply_to(request), offer(admission.ticket)});
  auto lane = make_lane(answer.header_template, peers, admission.keys);
  send(answer);
  // A connector that has given up answers a repeated offer with `close`.
  pmd::repeat(context_.loop, answer.repeats, first_repeat,
              [this, &answer, key = request.lane, weak = lane->shared()] {
                if (const auto shared = weak.lock(); shared && shared->heard) {
                  offers_.erase(key);
                } else if (shared) {
                  send(answer);
                }
              });
  return lane;
}

Buffer LaneMaker::offer(Bytes ticket) const {
  return pmd::encode_offer(Terms{static_cast<std::uint16_t>(nic_->packet_size())}, ticket);
}

void LaneMaker::send(const Answer& answer) const {
  nic_->post(answer.header_template, Type::answer, answer.message);
}

std::unique_ptr<Lane> LaneMaker::make_lane(const HeaderTemplate& header_template,
                                           const Terms& peers,
                                           const std::optional<pmd::LaneKeys>& keys) {
  auto lane = std::make_unique<Lane>(
      nic_, header_template, std::min<std::size_t>(nic_->packet_size(), peers.packet_size), keys);
  lanes_[lane->key()] = lane->shared();
  return lane;
}

std::shared_ptr<LaneShared> LaneMaker::find_lane(LaneKey key) const {
  const auto found = lanes_.find(key);
  return found != lanes_.end() ? found->second.lock() : nullptr;
}

void LaneMaker::forget_ended_lanes() {
  std::erase_if(lanes_, [](const auto& entry) { return entry.second.expired(); });
}

}  // namespace railyard::eth
