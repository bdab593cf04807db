#!/usr/bin/env bash
# Usage: run.sh FOLDER_OF_LIBGPUHEAP [doctest's options]
# Runs the bridge's tests for each PyTorch that tools/check_bridge.py has put beside this file.
set -u
core=$(realpath "${1:?Name the folder that holds libgpuheap.so.}")
shift
cd "$(dirname "$0")"

run() {
  local release=$1 mode=$2 output status
  output=$(LD_LIBRARY_PATH=$core:$PWD/$release${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} \
    timeout 45 "$release/tests" "${@:2}" --no-intro 2>&1)
  status=$?
  printf 'PyTorch %s, %s: exit status %s\n%s\n\n' "$release" "$mode" $status "$output"
  return $status
}

# Starting CUDA takes longer than the tests do, so they all start at once. main.cpp has the modes.
processes=()
for release in */; do
  for mode in native observe heap no-stitch late; do
    run "${release%/}" $mode "$@" &
    processes+=($!)
  done
done

failed=0
for process in "${processes[@]}"; do wait "$process" || ((++failed)); done
echo "$failed of ${#processes[@]} runs failed."
[ $failed = 0 ]
