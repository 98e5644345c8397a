#!/usr/bin/env bash
# Runs tests on the libtorch_npu.so in the given folder, which was built with ThreadSanitizer.
# Fails if a test does, or if the sanitizer reports anything in any process.
set -euo pipefail
folder=$(realpath "$1")
cd "$(dirname "$0")"
rm -f "$folder"/report.*

sanitized() {
  # Without address randomisation, which older sanitizers cannot cope with on newer kernels.
  setarch -R env LD_PRELOAD="$(c++ -print-file-name=libtsan.so)" LD_LIBRARY_PATH="$folder" \
    TSAN_OPTIONS="log_path=$folder/report suppressions=$PWD/thread_sanitizer.supp exitcode=0 \
      die_after_fork=0 report_thread_leaks=0 report_signal_unsafe=0" "$@"
}

# Otherwise the ordinary library would pass for it.
sanitized python -c 'import sys, torch; assert sys.argv[1] in open("/proc/self/maps").read()' \
  "$folder/libtorch_npu.so"

sanitized python -m pytest --numprocesses=2 --dist=loadfile -m 'not slow and not long' "${@:2}"

if compgen -G "$folder/report.*" >/dev/null; then
  cat "$folder"/report.*
  exit 1
fi
