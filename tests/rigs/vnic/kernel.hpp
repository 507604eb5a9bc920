// Stands in for the kernel behind /dev/infiniband. This is the one place that knows every model.
// Each call returns what its system call would, and sets errno.
#pragma once

#include <sys/types.h>

#include <optional>

#include "core/system.hpp"

namespace vnic::kernel {

/// Whether this process runs on a simulated host.
bool present();

/// The number of the device that a path names, if it is a verbs device file.
std::optional<unsigned> device_at(const char* path);
unsigned device_of(int fd);
/// What netlink would tell of the device with this file name, such as uverbs0.
int index_of(const std::string& file);

bool is_cm(const char* path);

int open_device(unsigned device);
int open_cm();
ssize_t execute(int fd, Bytes written);
/// The verbs ioctl.
int invoke(int fd, void* argument);
/// The program is about to close a device file or a channel.
void release(int fd);

}  // namespace vnic::kernel
