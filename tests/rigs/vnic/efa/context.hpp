// The commands that the kernel's EFA driver and the firmware answer.
#pragma once

#include "efa/srd.hpp"

namespace vnic::efa {

class EfaContext : public Context {
 public:
  EfaContext(Machine& machine, Place place, int file, Srd& srd)
      : Context(machine, place, file), srd_(srd) {}

  void execute(const Command& command) override;

 private:
  [[nodiscard]] std::uint32_t supported_rights() const override;
  [[nodiscard]] int error_when_lost() const override { return ENODEV; }
  [[nodiscard]] Generation generation() const { return device().hardware.generation; }
  [[nodiscard]] std::uint32_t max_sends() const;
  [[nodiscard]] ib_uverbs_query_device_resp attributes() const;

  void describe_context(const Method& method) override;
  void query_device(const Command& command) const;
  void alloc_pd(const Command& command);
  void create_cq(const Command& command);
  void destroy_cq(const Command& command);
  void create_qp(const Command& command);
  void modify_qp(const Command& command);
  void query_qp(const Command& command) const;
  void create_ah(const Command& command);
  std::shared_ptr<Route> route_to(const std::shared_ptr<EfaPd>& pd, Place peer);

  Srd& srd_;
};

}  // namespace vnic::efa
