#include <fmt/core.h>

#include "doctor/chosen_ports.hpp"
#include "doctor/judge.hpp"

namespace railyard::doctor {
namespace {

/// Without the remedy, which is meant for host memory.
std::string_view cause_of(const Status& status) {
  const std::string_view text = status.error().detail();
  return text.substr(0, text.find("; "));
}

Finding judge_gpu(const GpuTrial& trial, const Requirements& requirements, Verdict severity) {
  if (!trial.allocated) {
    return explain(severity, trial.allocated.error(), "check `nvidia-smi`");
  }
  if (requirements.gpu_memory == GpuMemory::staged) {
    return fine("staged through host memory, as gpu-memory says");
  }
  if (trial.nic.empty() || !wants_rdma(requirements)) {
    return severity == Verdict::failure
               ? Finding{severity, "gpu-memory is direct, and there is no RDMA rail",
                         "use `--gpu-memory auto`, or an RDMA NIC"}
               : fine("no RDMA rail, so moved by CUDA IPC or staged");
  }
  const std::string_view outcome = severity == Verdict::failure ? "cannot move" : "is staged";
  if (!trial.nic_can_map) {
    return {severity, fmt::format("CUDA offers no GPUDirect RDMA, so its memory {}", outcome),
            "use a data-centre or workstation GPU, passed through whole if this is a guest"};
  }
  if (trial.dma_buf && requirements.gpu_mapping != AllowedMapping::peer_memory) {
    return fine("the nearest NIC maps it by dma-buf");
  }
  if (trial.peermem && requirements.gpu_mapping != AllowedMapping::dma_buf) {
    return fine("the nearest NIC maps it by peermem");
  }
  if (trial.dma_buf || trial.peermem) {
    return {severity,
            fmt::format("gpu-mapping forbids {}, the only way that works, so its memory {}",
                        trial.dma_buf ? "dma-buf" : "peermem", outcome),
            "use `--gpu-mapping auto`"};
  }
  return {severity,
          fmt::format("no NIC maps its memory, which {} (dma-buf: {}; peermem: {})", outcome,
                      cause_of(trial.dma_buf), cause_of(trial.peermem)),
          "use NVIDIA's open kernel modules on Linux 5.12 or later, or `sudo modprobe "
          "nvidia-peermem`; if BAR1 is full, `nvidia-smi -q` shows it"};
}

}  // namespace

Findings check_gpudirect(const Facts& facts) {
  const GpuFacts& gpu = facts.gpu;
  const GpuMemory mode = facts.requirements.gpu_memory;
  if (mode == GpuMemory::off) {
    return not_applicable("gpu-memory is off");
  }
  if (gpu.on_pci == 0 && gpu.trials.empty() && mode != GpuMemory::direct) {
    return not_applicable("no NVIDIA GPU");
  }
  const Verdict severity = mode == GpuMemory::direct ? Verdict::failure : Verdict::warning;
  Findings findings;
  for (const GpuTrial& trial : gpu.trials) {
    findings.add(trial.gpu, judge_gpu(trial, facts.requirements, severity));
  }
  if (!gpu.cuda) {
    findings.add(explain(severity, gpu.cuda.error(), "check `nvidia-smi`"));
  }
  return findings;
}

}  // namespace railyard::doctor
