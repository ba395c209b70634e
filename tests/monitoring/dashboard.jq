# Turns the dashboard into input for `promtool test rules`, which evaluates each panel's queries.
#
# $metrics is metrics.txt: one scrape of the operator, as a unit test in src/operator/metrics.rs checks.
# Each counter grows by its scraped value every minute, and each gauge is constant.

# By panel title and refId: the labels and value of each series. A query with no entry fails the test.
def expected_samples: {
  "Waiting pods by cause/A": {"{reason=\"Starting\"}": 3, "{reason=\"NodeLost\"}": 6},
  "Stuck pods by namespace/A": {"{namespace=\"team-a\"}": 2, "{namespace=\"team-b\"}": 4},
  "Worker wait time/A": {"{}": 3},
  "Worker wait time/B": {"{}": 3.9},
  "Idle GPUs by cause/A": {"{reason=\"NodeLost\"}": 10},
  "Idle GPU hours by namespace/A": {"{namespace=\"team-a\"}": 16, "{namespace=\"team-b\"}": 4},
  "Restarts in place per hour/A": {"{namespace=\"team-a\",cause=\"lost\"}": 60},
  "RendezvousJob restarts per hour/A": {"{cause=\"failure\"}": 60}
};

def build_input_series:
  split(" ") as [$series, $value]
  | ($series | test("_(total|bucket)[{]")) as $is_counter
  | {$series, values: (if $is_counter then "0+\($value)x180" else "\($value)x180" end)};

def expand_variables($all_namespaces):
  gsub("[$]namespace"; $all_namespaces) | gsub("[$]__rate_interval"; "5m") | gsub("[$]__range"; "2h");

(.templating.list[] | select(.name == "namespace").allValue) as $all_namespaces
| {tests: [{
  interval: "1m",
  input_series: ($metrics | rtrimstr("\n") | split("\n") | map(build_input_series)),
  promql_expr_test: [.panels[] | .title as $title | .targets[] | {
    # promtool compares floats exactly.
    expr: "round(10 * (\(.expr | expand_variables($all_namespaces)))) / 10",
    eval_time: "3h",
    exp_samples: (expected_samples["\($title)/\(.refId)"] | to_entries | map({labels: .key, value}))
  }]
}]}
