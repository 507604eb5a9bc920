#include "mlx5/context.hpp"

#include <fcntl.h>
#include <sys/stat.h>

namespace vnic::mlx5 {
namespace {

constexpr std::uint32_t max_queue = 1 << 15;
constexpr std::uint32_t max_send_blocks = 1 << 14;
constexpr std::uint32_t max_descriptor = 512;
constexpr std::uint32_t max_sges = 30;
constexpr std::uint32_t max_cq_depth = 1 << 22;

// A page of registers has one for arming CQs and two for sends. The library numbers the latter as
// if there were four, and maps the pages of thread domains from a later offset.
constexpr std::size_t cq_register = 0x20;
constexpr std::size_t first_send_register = 0x800;
constexpr std::uint32_t registers_per_page = 2;
constexpr std::uint32_t numbers_per_page = 4;
constexpr std::size_t first_dynamic_page = MLX5_IB_MMAP_ALLOC_WC << 8;
constexpr std::uint32_t dynamic_pages = 256;

struct Ah : Object {
  explicit Ah(std::shared_ptr<Pd> owner) : pd(std::move(owner)) {}

  std::shared_ptr<Pd> pd;
};

std::size_t page_size() { return static_cast<std::size_t>(getpagesize()); }

}  // namespace

Mlx5Context::Mlx5Context(Machine& machine, Place place, int file, Adapters& adapters)
    : Context(machine, place, file),
      adapters_(adapters),
      pages_(
          std::make_shared<Mapping>(file, 0, (first_dynamic_page + dynamic_pages) * page_size())),
      port_changes_(device().port_changes) {
  adapters_.attach(*this);
}

Mlx5Context::~Mlx5Context() { adapters_.detach(*this); }

bool Mlx5Context::poll() {
  report_port();
  if (has_lost_device()) {
    return false;
  }
  bool worked = false;
  // As with sends, one write to the register may have overwritten those for other CQs.
  const std::atomic_ref arm(*reinterpret_cast<std::uint64_t*>(pages_->data() + cq_register));
  if (arm.load(std::memory_order_relaxed) != 0 && arm.exchange(0) != 0) {
    std::ranges::for_each(cqs_, &Cq::take_arm);
    worked = true;
  }
  for (const auto& [offset, doorbell] : doorbells_) {
    worked |= doorbell->poll();
  }
  return worked;
}

void Mlx5Context::report_port() {
  if (!async_events() || removal_reported_) {
    return;
  }
  if (has_lost_device()) {
    removal_reported_ = true;
    async_events()->post(0, IBV_EVENT_DEVICE_FATAL);
    hang_up_channels();
    return;
  }
  while (port_changes_ != device().port_changes) {
    async_events()->post(1, ++port_changes_ % 2 == 0 ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR);
  }
}

void Mlx5Context::execute(const Command& command) {
  require_device(command);
  switch (command.opcode()) {
    case IB_USER_VERBS_CMD_QUERY_DEVICE:
      command.respond(attributes());
      break;
    case Command::extended | IB_USER_VERBS_EX_CMD_QUERY_DEVICE:
      query_device(command);
      break;
    case IB_USER_VERBS_CMD_QUERY_PORT:
      query_port(command);
      break;
    case IB_USER_VERBS_CMD_ALLOC_PD: {
      ib_uverbs_alloc_pd_resp core{};
      core.pd_handle = add(std::make_shared<Pd>());
      command.respond(core, bytes_of(mlx5_ib_alloc_pd_resp{core.pd_handle}));
      break;
    }
    case IB_USER_VERBS_CMD_OPEN_XRCD:
      open_xrcd(command);
      break;
    case IB_USER_VERBS_CMD_CLOSE_XRCD:
      remove<Xrcd>(command.request<ib_uverbs_close_xrcd>().xrcd_handle);
      break;
    case IB_USER_VERBS_CMD_CREATE_CQ:
      create_cq<ib_uverbs_create_cq>(command);
      break;
    case Command::extended | IB_USER_VERBS_EX_CMD_CREATE_CQ:
      create_cq<ib_uverbs_ex_create_cq>(command);
      break;
    case IB_USER_VERBS_CMD_DESTROY_CQ:
      destroy_cq(command);
      break;
    case IB_USER_VERBS_CMD_CREATE_SRQ:
      create_srq<ib_uverbs_create_srq>(command);
      break;
    case IB_USER_VERBS_CMD_CREATE_XSRQ:
      create_srq<ib_uverbs_create_xsrq>(command);
      break;
    case IB_USER_VERBS_CMD_MODIFY_SRQ:
      modify_srq(command);
      break;
    case IB_USER_VERBS_CMD_QUERY_SRQ:
      query_srq(command);
      break;
    case IB_USER_VERBS_CMD_DESTROY_SRQ:
      command.respond(ib_uverbs_destroy_srq_resp{
          remove<Srq>(command.request<ib_uverbs_destroy_srq>().srq_handle)->events.retire()});
      break;
    case IB_USER_VERBS_CMD_CREATE_QP:
      create_qp(command);
      break;
    case IB_USER_VERBS_CMD_MODIFY_QP: {
      const auto request = command.request<ib_uverbs_modify_qp>();
      find<Qp>(request.qp_handle)->modify(request);
      break;
    }
    case IB_USER_VERBS_CMD_QUERY_QP:
      query_qp(command);
      break;
    case IB_USER_VERBS_CMD_DESTROY_QP:
      command.respond(ib_uverbs_destroy_qp_resp{
          remove<Qp>(command.request<ib_uverbs_destroy_qp>().qp_handle)->events.retire()});
      break;
    case IB_USER_VERBS_CMD_CREATE_AH:
      create_ah(command);
      break;
    case IB_USER_VERBS_CMD_DESTROY_AH:
      remove<Ah>(command.request<ib_uverbs_destroy_ah>().ah_handle);
      break;
    default:
      Context::execute(command);
  }
}

std::uint32_t Mlx5Context::supported_rights() const {
  return IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE |
         IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_MW_BIND | IBV_ACCESS_HUGETLB;
}

void Mlx5Context::describe_context(const Method& method) {
  const auto wish = method.input<mlx5_ib_alloc_ucontext_req_v2>(UVERBS_ATTR_UHW_IN);
  require((wish.flags & MLX5_IB_ALLOC_UCTX_DEVX) == 0, EOPNOTSUPP);
  require(wish.total_num_bfregs >= registers_per_page);
  shared_registers_ = wish.total_num_bfregs;
  mlx5_ib_alloc_ucontext_resp driver{};
  driver.qp_tab_size = 1 << 18;
  driver.bf_reg_size = device().hardware.blueflame ? Doorbell::size : 0;
  driver.tot_bfregs = shared_registers_;  // without any, the library would need an ioctl
  driver.cache_line_size = 64;
  driver.max_sq_desc_sz = 2 * max_descriptor;
  driver.max_rq_desc_sz = max_descriptor;
  driver.max_send_wqebb = max_send_blocks;
  driver.max_recv_wr = max_queue;
  driver.max_srq_recv_wr = max_queue;
  driver.num_ports = 1;
  driver.response_length = sizeof driver;
  driver.cqe_version = 1;
  driver.cmds_supp_uhw = MLX5_USER_CMDS_SUPP_UHW_QUERY_DEVICE | MLX5_USER_CMDS_SUPP_UHW_CREATE_AH;
  driver.log_uar_size = static_cast<std::uint32_t>(std::countr_zero(page_size()));
  driver.num_uars_per_page = 1;
  driver.num_dyn_bfregs = (dynamic_pages - 1) * registers_per_page;  // the library takes one more
  method.output(UVERBS_ATTR_UHW_OUT, driver);
}

ib_uverbs_query_device_resp Mlx5Context::attributes() const {
  const Hardware& hardware = device().hardware;
  const Port port{place(), hardware};
  ib_uverbs_query_device_resp device{};
  device.fw_ver = std::uint64_t{16} << 32 | 35 << 16 | 1000;
  device.node_guid = port.node_guid();
  device.sys_image_guid = port.guid();
  device.vendor_id = 0x02c9;
  device.vendor_part_id = hardware.part();
  device.device_cap_flags = IBV_DEVICE_PORT_ACTIVE_EVENT | IBV_DEVICE_RC_RNR_NAK_GEN |
                            (hardware.xrc ? IBV_DEVICE_XRC : 0);
  device.max_mr_size = hardware.max_mr_size;
  device.page_size_cap = 0xffff'f000;
  device.max_qp = hardware.max_qp;
  device.max_qp_wr = max_send_blocks;
  device.max_sge = device.max_sge_rd = device.max_srq_sge = max_sges;
  device.max_cq = device.max_pd = device.max_srq = device.max_ah = 1 << 16;
  device.max_cqe = max_cq_depth - 1;
  device.max_mr = hardware.max_mr;
  device.max_qp_rd_atom = device.max_qp_init_rd_atom = max_reads;
  device.max_res_rd_atom = max_reads * hardware.max_qp;
  device.max_srq_wr = max_queue - 1;
  device.max_pkeys = 1;
  device.local_ca_ack_delay = 16;
  device.phys_port_cnt = 1;
  return device;
}

void Mlx5Context::query_device(const Command& command) const {
  // The library asks once it has mapped the shared registers. The seal refuses it any more.
  if (!device().hardware.thread_domains) {
    checked(fcntl(file(), F_ADD_SEALS, F_SEAL_FUTURE_WRITE), "seal");
  }
  ib_uverbs_ex_query_device_resp core{};
  core.base = attributes();
  core.device_cap_flags_ex = core.base.device_cap_flags;
  core.response_length = static_cast<std::uint32_t>(std::min(sizeof core, command.core_room()));
  command.respond(core);
}

void Mlx5Context::query_port(const Command& command) const {
  require(command.request<ib_uverbs_query_port>().port_num == 1);
  const Port port{place(), device().hardware};
  const bool up = device().port_up();
  ib_uverbs_query_port_resp response{};
  response.state = up ? IBV_PORT_ACTIVE : IBV_PORT_DOWN;
  response.phys_state = up ? 5 : 2;  // link up, or polling
  response.max_msg_sz = max_message;
  response.max_mtu = IBV_MTU_4096;
  response.active_mtu = port.mtu_code();
  response.gid_tbl_len = port.gid_count();
  response.pkey_tbl_len = 1;
  response.max_vl_num = 3;
  response.active_width = 2;  // 4 lanes
  response.active_speed = static_cast<std::uint8_t>(32 * port.gigabits() / 100);
  response.flags = port.hardware.grh_required ? IBV_QPF_GRH_REQUIRED : 0;
  if (port.hardware.roce) {
    response.link_layer = IBV_LINK_LAYER_ETHERNET;
    response.port_cap_flags = IBV_PORT_IP_BASED_GIDS;
  } else {
    response.link_layer = IBV_LINK_LAYER_INFINIBAND;
    response.lid = port.lid();
    response.lmc = lmc;
    response.sm_lid = 1;
    response.subnet_timeout = 18;
  }
  command.respond(response);
}

void Mlx5Context::open_xrcd(const Command& command) {
  require(device().hardware.xrc, EOPNOTSUPP);
  std::optional<Xrcd::File> name;
  if (const auto fd = static_cast<int>(command.request<ib_uverbs_open_xrcd>().fd); fd != -1) {
    struct stat status{};
    require(role_of(fd) == Role::none && fstat(fd, &status) == 0, EBADF);
    name = {status.st_dev, status.st_ino};
  }
  command.respond(ib_uverbs_open_xrcd_resp{add(std::make_shared<Xrcd>(name))});
}

template <class Request>
void Mlx5Context::create_cq(const Command& command) {
  constexpr bool extended = std::is_same_v<Request, ib_uverbs_ex_create_cq>;
  const auto request = command.request<Request>();
  const auto wish = command.driver_request<Request, mlx5_ib_create_cq>();
  Cq::Shape shape{request.user_handle, wish.buf_addr, wish.db_addr,
                  request.cqe + 1,     wish.cqe_size, false};
  if constexpr (extended) {
    shape.ignores_overrun = (request.flags & IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN) != 0;
  }
  require(std::has_single_bit(shape.depth) && shape.depth <= max_cq_depth);
  require(request.comp_vector < completion_vectors && wish.cqe_comp_en == 0);
  require(wish.cqe_size == sizeof(mlx5_cqe64) || wish.cqe_size == 2 * sizeof(mlx5_cqe64));
  trap_calls(request.user_handle);
  const auto cq = std::make_shared<Cq>(*this, shape, find_channel(request.comp_channel));
  cqs_.push_back(cq.get());

  ib_uverbs_create_cq_resp core{};
  core.cq_handle = add(cq, cq->trap.handle());
  core.cqe = request.cqe;
  // Never 0, so that a write to the register shows.
  const mlx5_ib_create_cq_resp driver{.cqn = cq->claim.number() + 1, .reserved = 0};
  if constexpr (extended) {
    const std::array<std::uint32_t, 4> longer{core.cq_handle, core.cqe, 0,
                                              sizeof(ib_uverbs_ex_create_cq_resp)};
    command.respond(longer, bytes_of(driver));
  } else {
    command.respond(core, bytes_of(driver));
  }
}

void Mlx5Context::destroy_cq(const Command& command) {
  const auto cq = remove<Cq>(command.request<ib_uverbs_destroy_cq>().cq_handle);
  std::erase(cqs_, cq.get());
  command.respond(ib_uverbs_destroy_cq_resp{cq->events.retire(), 0});
}

std::shared_ptr<Cq> Mlx5Context::cq_in_use(std::uint32_t handle) const {
  auto cq = find<Cq>(handle);
  cq->trap.cover(*reinterpret_cast<ibv_cq_ex*>(cq->shape.address));
  return cq;
}

template <class Request>
void Mlx5Context::create_srq(const Command& command) {
  const auto request = command.request<Request>();
  const auto wish = command.driver_request<Request, mlx5_ib_create_srq>();
  require(request.max_wr < max_queue && request.max_sge <= max_sges + 1 && wish.flags == 0);
  Srq::Shape shape{.address = request.user_handle,
                   .queue = {.ring = wish.buf_addr,
                             .record = wish.db_addr,
                             .depth = std::bit_ceil(request.max_wr + 1),
                             .stride = std::bit_ceil(16 * (1 + std::max(1U, request.max_sge))),
                             .linked = true},
                   .user_index = wish.uidx,
                   .pd = find<Pd>(request.pd_handle),
                   .xrcd = nullptr,
                   .cq = nullptr};
  if constexpr (std::is_same_v<Request, ib_uverbs_create_xsrq>) {
    require(request.srq_type == IBV_SRQT_XRC, EOPNOTSUPP);
    shape.xrcd = find<Xrcd>(request.xrcd_handle);
    shape.cq = cq_in_use(request.cq_handle);
  }
  const auto srq = std::make_shared<Srq>(*this, adapters_, std::move(shape));
  ib_uverbs_create_srq_resp core{};
  core.srq_handle = add(srq);
  core.max_wr = request.max_wr;
  core.max_sge = request.max_sge;
  core.srqn = srq->number();
  command.respond(core, bytes_of(mlx5_ib_create_srq_resp{core.srqn, 0}));
}

void Mlx5Context::modify_srq(const Command& command) const {
  const auto request = command.request<ib_uverbs_modify_srq>();
  const auto srq = find<Srq>(request.srq_handle);
  require(request.attr_mask == IBV_SRQ_LIMIT && request.srq_limit < srq->shape.queue.depth);
  srq->limit = request.srq_limit;
}

void Mlx5Context::query_srq(const Command& command) const {
  const auto srq = find<Srq>(command.request<ib_uverbs_query_srq>().srq_handle);
  const ReceiveQueue::Shape& queue = srq->shape.queue;
  command.respond(ib_uverbs_query_srq_resp{queue.depth - 1, queue.stride / 16 - 1, srq->limit, 0});
}

std::shared_ptr<Doorbell> Mlx5Context::doorbell_for(const mlx5_ib_create_qp& wish,
                                                    std::uint32_t& index) {
  const bool own = (wish.flags & MLX5_QP_FLAG_BFREG_INDEX) != 0;
  require(!own || wish.bfreg_index < dynamic_pages * registers_per_page);
  // The others take turns at the shared registers, but for the first, which has no BlueFlame.
  const std::uint32_t number =
      own ? wish.bfreg_index : 1 + last_register_++ % (shared_registers_ - 1);
  const std::uint32_t page = number / registers_per_page;
  const std::uint32_t slot = number % registers_per_page;
  index = page * numbers_per_page + slot;
  const bool blueflame = device().hardware.blueflame;
  const std::size_t offset = ((own ? first_dynamic_page : 0) + page) * page_size() +
                             first_send_register + (blueflame ? slot * Doorbell::size : 0);
  auto& doorbell = doorbells_[offset];
  if (!doorbell) {
    doorbell = std::make_shared<Doorbell>(Doorbell::Shape{pages_, offset, blueflame, own},
                                          device().counters);
  }
  return doorbell;
}

void Mlx5Context::create_qp(const Command& command) {
  const auto request = command.request<ib_uverbs_create_qp>();
  const auto wish = command.driver_request<ib_uverbs_create_qp, mlx5_ib_create_qp>();
  const bool rc = request.qp_type == IBV_QPT_RC;
  const bool receives = rc || (request.qp_type == IBV_QPT_UD && !device().hardware.roce);
  const bool xrc = request.qp_type == IBV_QPT_XRC_SEND || request.qp_type == IBV_QPT_XRC_RECV;
  require(receives || (xrc && device().hardware.xrc), EOPNOTSUPP);
  require((wish.flags & MLX5_QP_FLAG_SIGNATURE) == 0, EOPNOTSUPP);
  require(wish.sq_wqe_count <= max_send_blocks && wish.rq_wqe_count <= max_queue);
  const bool scatters = rc && (wish.flags & MLX5_QP_FLAG_SCATTER_CQE) != 0;
  const bool all_signalled =
      request.sq_sig_all != 0 || (wish.flags & MLX5_QP_FLAG_ALLOW_SCATTER_CQE) != 0;
  Qp::Shape shape{
      .address = request.user_handle,
      .type = static_cast<ibv_qp_type>(request.qp_type),
      .capacity = {request.max_send_wr, request.max_recv_wr, request.max_send_sge,
                   request.max_recv_sge, request.max_inline_data},
      .user_index = wish.uidx,
      .scatters_receives = scatters,
      .scatters_reads = scatters && all_signalled,
      .send_ring = wish.buf_addr + (std::uint64_t{wish.rq_wqe_count} << wish.rq_wqe_shift),
      .send_blocks = request.qp_type == IBV_QPT_XRC_RECV ? 0 : wish.sq_wqe_count,
      .receives = {.ring = wish.buf_addr,
                   .record = wish.db_addr,
                   .depth = receives && request.is_srq == 0 ? wish.rq_wqe_count : 0,
                   .stride = 1U << wish.rq_wqe_shift,
                   .linked = false}};
  mlx5_ib_create_qp_resp driver{};
  if (shape.type == IBV_QPT_XRC_RECV) {
    shape.xrcd = find<Xrcd>(request.pd_handle);
  } else {
    shape.pd = find<Pd>(request.pd_handle);
    shape.send_cq = cq_in_use(request.send_cq_handle);
    shape.doorbell = doorbell_for(wish, driver.bfreg_index);
  }
  if (receives) {
    shape.receive_cq = cq_in_use(request.recv_cq_handle);
    shape.srq = request.is_srq != 0 ? find<Srq>(request.srq_handle) : nullptr;
    require(!shape.srq || !shape.srq->shape.xrcd);
    shape.scatters_reads &= shape.send_cq->shape.entry_size == sizeof(mlx5_cqe64);
  }
  const auto qp = std::make_shared<Qp>(*this, adapters_, std::move(shape));

  ib_uverbs_create_qp_resp core{};
  core.qp_handle = add(qp, qp->trap.handle());
  core.qpn = qp->number();
  core.max_send_wr = request.max_send_wr;
  core.max_recv_wr = request.max_recv_wr;
  core.max_send_sge = request.max_send_sge;
  core.max_recv_sge = request.max_recv_sge;
  core.max_inline_data = request.max_inline_data;
  command.respond(core, bytes_of(driver));
}

// The library asks only on RoCE. It would otherwise seek the neighbour on the machine's own
// network.
void Mlx5Context::create_ah(const Command& command) {
  const auto request = command.request<ib_uverbs_create_ah>();
  const ib_uverbs_ah_attr& path = request.attr;
  require(path.port_num == 1);
  adapters_.check_path(place(), path.is_global != 0, path.grh.sgid_index,
                       std::to_array(path.grh.dgid));
  ib_uverbs_create_ah_resp core{};
  core.ah_handle = add(std::make_shared<Ah>(find<Pd>(request.pd_handle)));
  command.respond(core);
}

void Mlx5Context::query_qp(const Command& command) const {
  const auto qp = find<Qp>(command.request<ib_uverbs_query_qp>().qp_handle);
  const ib_uverbs_modify_qp& set = qp->attributes();
  const ibv_qp_cap& capacity = qp->shape.capacity;
  ib_uverbs_query_qp_resp core{};
  core.qp_state = core.cur_qp_state = static_cast<std::uint8_t>(qp->state());
  core.dest = set.dest;
  core.qkey = set.qkey;
  core.rq_psn = set.rq_psn;
  core.sq_psn = set.sq_psn;
  core.dest_qp_num = set.dest_qp_num;
  core.qp_access_flags = set.qp_access_flags;
  core.path_mtu = set.path_mtu;
  core.max_rd_atomic = set.max_rd_atomic;
  core.max_dest_rd_atomic = set.max_dest_rd_atomic;
  core.min_rnr_timer = set.min_rnr_timer;
  core.port_num = set.port_num;
  core.timeout = set.timeout;
  core.retry_cnt = set.retry_cnt;
  core.rnr_retry = set.rnr_retry;
  core.max_send_wr = capacity.max_send_wr;
  core.max_recv_wr = qp->shape.receives.depth;
  core.max_send_sge = capacity.max_send_sge;
  core.max_recv_sge = capacity.max_recv_sge;
  core.max_inline_data = capacity.max_inline_data;
  command.respond(core);
}

}  // namespace vnic::mlx5
