// The settings, the key, encryption, and whether a node starts.

#include <sys/stat.h>

#include <fmt/core.h>

#include "base/text.hpp"
#include "doctor/judge.hpp"

namespace railyard::doctor {
namespace {

/// The checks of lcores and ports say these better.
bool has_own_check(std::string_view warning) {
  return warning.find("far from all its rails") != std::string_view::npos ||
         warning.find(" is down") != std::string_view::npos;
}

}  // namespace

Findings check_config(const Facts& facts) {
  const Requirements& requirements = facts.requirements;
  if (!requirements.valid) {
    Finding finding = explain(Verdict::failure, requirements.valid.error(), "correct that line");
    finding.summary += " (the other checks use the defaults)";
    return finding;
  }
  return fine(requirements.file.empty() ? "no file; the options are valid"
                                        : quote(requirements.file));
}

Findings check_key(const Facts& facts) {
  using enum KeyFacts::Source;
  const KeyFacts& key = facts.key;
  if (key.source == none) {
    return Finding{Verdict::warning, "with --no-auth, whoever reaches the node's port can connect",
                   "drop --no-auth, and give every node the same key file"};
  }
  if (key.source == setting) {
    return fine("given in the settings");
  }
  if (!key.usable) {
    return explain(Verdict::failure, key.usable.error(), "copy the key file from another node");
  }
  if (!key.exists && key.can_be_made) {
    return fine(fmt::format("none yet: the first node makes {}, which every other host needs too",
                            key.path));
  }
  if (!key.exists) {
    return Finding{Verdict::failure, fmt::format("{} is missing, and cannot be made", key.path),
                   "name a key file with --key-file, or set XDG_CONFIG_HOME to a folder of yours"};
  }
  // A group may read it: that is how a service's key is shared with its operators.
  if ((key.mode & (S_IROTH | S_IWOTH | S_IWGRP)) != 0) {
    return Finding{Verdict::warning,
                   fmt::format("other users can {} {} (mode {:04o})",
                               (key.mode & S_IROTH) != 0 ? "read" : "change", key.path, key.mode),
                   "`chmod g-w,o-rw` on it; replace the key if they are not trusted"};
  }
  return fine(key.path);
}

Findings check_encryption(const Facts& facts) {
  if (!facts.requirements.encrypt) {
    return Finding{Verdict::warning,
                   "with --encrypt off here and at a peer, the network can read and alter traffic",
                   "drop --encrypt off, unless the network is trusted or encrypts by itself"};
  }
  return fine("on for TCP and Ethernet; RDMA, shared memory and loopback have none");
}

Findings check_node(const Facts& facts) {
  const NodeFacts& node = facts.node;
  if (!node.started) {
    Finding finding = explain(Verdict::failure, node.started.error(),
                              "mend what the other checks find, and add `--log-level debug`");
    finding.summary.insert(0, "does not start: ");
    return finding;
  }
  std::vector<std::string> nids;
  nids.reserve(node.rails.size());
  for (const NodeStatus::Rail& rail : node.rails) {
    nids.push_back(rail.nid);
  }
  Findings findings = fine("starts, with " + some_of(nids));
  if (!node.port_free) {
    // Its user may be the very node that is meant.
    const bool taken = node.port_free.error().code() == Errc::in_use;
    findings.add(explain(taken ? Verdict::warning : Verdict::failure, node.port_free.error(),
                         "choose another port with --listen"));
  }
  for (const std::string& warning : node.warnings) {
    if (!has_own_check(warning)) {
      findings.add(explain(Verdict::warning, Error(Errc::system, warning),
                           "see the checks below, or change --net"));
    }
  }
  return findings;
}

}  // namespace railyard::doctor
