# From Meson's testlog.json, one line per test case: passed, failed or skipped, then its name.
# GoogleTest's cases are read from its output, which also comes out of a guest. A program counts as
# a case itself if it reports none, or if it fails without naming one, as in a crash.

def verdict: {OK: "passed", SKIP: "skipped", SKIPPED: "skipped"}[.] // "failed";

[.stdout // "" | scan("\\[ +(OK|SKIPPED|FAILED) +\\] ([^ ,\n]+).* \\(\\d+ ms\\)")] as $cases
| ($cases[] | "\(.[0] | verdict) \($stage): \(.[1])"),
  (select($cases == [] or ((.result | verdict) == "failed" and all($cases[]; .[0] != "FAILED")))
   | "\(.result | verdict) \($stage): \(.name)")
