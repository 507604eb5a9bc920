# From Meson's testlog.json, one line per test case: passed, failed or skipped, then its name.
# GoogleTest's and TAP's cases are read from the output, which also comes out of a guest. A program
# counts as a case itself if it reports none, or if it fails without naming one, as in a crash.

def verdict: {OK: "passed", SKIP: "skipped", SKIPPED: "skipped"}[.] // "failed";

def gtest_cases: scan("\\[ +(OK|SKIPPED|FAILED) +\\] ([^ ,\n]+).* \\(\\d+ ms\\)");
def tap_cases:
  split("\n")[]
  | scan("^(not )?ok \\d+ (?:- )?(.*?)( # SKIP.*)?$")
  | [if .[0] then "FAILED" elif .[2] then "SKIPPED" else "OK" end, .[1]];

[.stdout // "" | gtest_cases, tap_cases] as $cases
| ($cases[] | "\(.[0] | verdict) \($stage): \(.[1])"),
  (select($cases == [] or ((.result | verdict) == "failed" and all($cases[]; .[0] != "FAILED")))
   | "\(.result | verdict) \($stage): \(.name)")
