// The commands that the kernel's mlx5 driver and the firmware answer.
#pragma once

#include <rdma/mlx5-abi.h>

#include "mlx5/adapters.hpp"

namespace vnic::mlx5 {

class Mlx5Context : public Context {
 public:
  Mlx5Context(Machine& machine, Place place, int file, Adapters& adapters);
  ~Mlx5Context() override;

  void execute(const Command& command) override;
  /// Looks at its registers and its port, and says whether there was work.
  bool poll();

 private:
  [[nodiscard]] std::uint32_t supported_rights() const override;
  [[nodiscard]] int error_when_lost() const override { return EIO; }
  [[nodiscard]] ib_uverbs_query_device_resp attributes() const;
  void report_port();

  void describe_context(const Method& method) override;
  void query_device(const Command& command) const;
  void query_port(const Command& command) const;
  void open_xrcd(const Command& command);
  template <class Request>
  void create_cq(const Command& command);
  void destroy_cq(const Command& command);
  template <class Request>
  void create_srq(const Command& command);
  void modify_srq(const Command& command) const;
  void query_srq(const Command& command) const;
  void create_qp(const Command& command);
  void create_ah(const Command& command);
  void query_qp(const Command& command) const;
  [[nodiscard]] std::shared_ptr<Cq> cq_in_use(std::uint32_t handle) const;
  std::shared_ptr<Doorbell> doorbell_for(const mlx5_ib_create_qp& wish, std::uint32_t& index);

  Adapters& adapters_;
  std::shared_ptr<Mapping> pages_;
  std::map<std::size_t, std::shared_ptr<Doorbell>> doorbells_;  // by offset
  std::vector<Cq*> cqs_;
  std::uint32_t shared_registers_ = 0;
  std::uint32_t last_register_ = 0;
  std::uint32_t port_changes_;
  bool removal_reported_ = false;
};

}  // namespace vnic::mlx5
