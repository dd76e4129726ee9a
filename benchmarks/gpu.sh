#!/usr/bin/env bash
# gpu.sh DATA [OPTION...]: the GPU tests and benchmarks in under nine minutes, with a report in $OUT.
# The options are those of benchmarks.gpu. A step that fails leaves the others to run.
set -uo pipefail
python=${PYTHON:-python3} out=${OUT:-build/gpu} status=0
export PYTHONUNBUFFERED=1
mkdir -p "$out"

timeout 30 "$python" hatch_build.py # the cpu back end is a peer, and must not be slowed
timeout -k 5 170 "$python" -m pytest -q --tb=short -k "${TESTS:-cuda}" \
  tests/actors/backends --ignore tests/actors/backends/test_on_gpu.py 2>&1 | tee "$out/tests.log" || status=1
"$python" -m benchmarks.gpu "$@" --limit $((500 - SECONDS)) 2>"$out/benchmarks.log" |
  tee "$out/report.md" || status=1
{
  printf '## Python\n\n'
  timeout 25 "$python" -m benchmarks.actor 2>>"$out/benchmarks.log" || status=1
  printf '\n## Tests\n\n%s\n' "$(tail -n 1 "$out/tests.log")"
} >>"$out/report.md"
tail -n 20 "$out/benchmarks.log"
echo "The report is $out/report.md"
exit $status
