#!/usr/bin/env bash
# gpu.sh DATA [OPTION...]: the GPU tests and benchmarks in under nine minutes, with a report in $OUT.
# The options are those of benchmarks.gpu. A step that fails leaves the others to run.
# $TESTS chooses tests, as pytest's -k does. One that skips fails the run, since it has shown nothing.
set -uo pipefail
python=${PYTHON:-python3} out=${OUT:-build/gpu} tests=${TESTS:-cuda} status=0
export PYTHONUNBUFFERED=1
mkdir -p "$out"
if ! "$python" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("nvidia.dali"))'; then
  tests="($tests) and not dali" without='DALI is not installed, so its back end was not tested.'
fi

timeout 30 "$python" hatch_build.py # the cpu back end is a peer, and must not be slowed
timeout -k 5 170 "$python" -m pytest -q --tb=short -k "($tests) and not with_ray" \
  tests/actors/backends --ignore tests/actors/backends/test_on_gpu_with_ray.py 2>&1 | tee "$out/tests.log" || status=1
grep -q '^SKIPPED' "$out/tests.log" && status=1
"$python" -m benchmarks.gpu "$@" --limit $((500 - SECONDS)) 2>"$out/benchmarks.log" |
  tee "$out/report.md" || status=1
{
  printf '## Python\n\n'
  timeout 40 "$python" -m benchmarks.gpu.actor --rounds 5 2>>"$out/benchmarks.log" || status=1
  printf '\n## Tests\n\n%s\n\n%s\n' "$(tail -n 1 "$out/tests.log")" "${without-}"
} >>"$out/report.md"
tail -n 20 "$out/benchmarks.log"
echo "The report is $out/report.md. The run has $([ $status = 0 ] && echo passed || echo FAILED)."
exit $status
