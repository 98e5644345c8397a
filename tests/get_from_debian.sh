#!/usr/bin/env bash
# Usage: get_from_debian.sh FOLDER PROGRAM:PACKAGE...
# Unpacks each program that is neither in the folder nor on PATH. It needs no root and starts no service.
set -euo pipefail
mkdir -p "$1"
target=$(realpath "$1")
shift
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

apt=(apt-get -qq -o "APT::Sandbox::User=$(id -un)")
unpack() {
  if ! "${apt[@]}" download "$1" 2>/dev/null; then
    # The system's package lists are missing or old, so make some of our own.
    mkdir -p lists/partial cache
    apt+=(-o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch/cache")
    "${apt[@]}" update
    "${apt[@]}" download "$1"
  fi
  dpkg -x "$1"_*.deb root
}

for wanted in "$@"; do
  program=${wanted%:*}
  if [ -x "$target/$program" ] || command -v "$program" >/dev/null; then
    continue
  fi
  # An earlier package may have brought it: only newer releases package promtool apart.
  [ -e "root/usr/bin/$program" ] || unpack "${wanted#*:}"
  mv "root/usr/bin/$program" "$target"
done
