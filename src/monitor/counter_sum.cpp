#include "monitor/counter_sum.hpp"

#include "monitor/figures.hpp"

namespace railyard {

std::shared_ptr<LaneCounters> CounterSum::open_lane(std::vector<std::shared_ptr<CounterSum>> sums,
                                                    std::shared_ptr<Inbox> inbox) {
  const auto lane = std::make_shared<LaneCounters>();
  for (const auto& sum : sums) {
    sum->open_.insert(lane);
  }
  return {lane.get(), [lane, sums = std::move(sums), inbox = std::move(inbox)](LaneCounters*) {
            inbox->post([lane, sums] {
              for (const auto& sum : sums) {
                add_lane(sum->closed_, *lane);
                sum->open_.erase(lane);
              }
            });
          }};
}

void CounterSum::read(Counters& into) const {
  into = closed_;
  for (const auto& lane : open_) {
    add_lane(into, *lane);
  }
}

}  // namespace railyard
