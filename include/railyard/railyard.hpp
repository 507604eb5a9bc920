#pragma once

#include <railyard/atomic.hpp>
#include <railyard/completion_queue.hpp>
#include <railyard/config.hpp>
#include <railyard/device.hpp>
#include <railyard/log.hpp>
#include <railyard/memory.hpp>
#include <railyard/message.hpp>
#include <railyard/node.hpp>
#include <railyard/pages.hpp>
#include <railyard/paths.hpp>
#include <railyard/rails.hpp>
#include <railyard/result.hpp>
#include <railyard/session.hpp>
#include <railyard/tags.hpp>
#include <railyard/worker.hpp>
