# From Meson's testlog.json, the few lines that say why each failed program failed: what its failed
# cases printed, or else its last words, and the start of any sanitizer's report.

def lines: split("\n") | map(select(. != "") | "  " + .[:200]);

select(.result | IN("OK", "SKIP") | not)
| (.stdout // "") as $out
| (.stderr // "") as $err
| [$out | split("[ RUN      ]")[1:][] | select(test("\\[ +(OK|SKIPPED) +\\]") | not)] as $unfinished
| "\($stage): \(.name): \(.result), status \(.returncode)",
  if $unfinished == [] then $out | lines[-3:][] else $unfinished | join("\n") | lines[:12][] end,
  if $err | test("Sanitizer|runtime error")
  then $err | lines | .[(map(test("Sanitizer|runtime error")) | index(true)):][:20][]
  else $err | lines[-8:][]
  end
