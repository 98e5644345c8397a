#!/usr/bin/env bash
# Unpacks Debian's Prometheus into the given folder. It needs no root and starts no service.
set -euo pipefail
mkdir -p "$1"
target=$(realpath "$1")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

apt=(apt-get -qq -o "APT::Sandbox::User=$(id -un)")
if ! "${apt[@]}" download prometheus 2>/dev/null; then
  # The system's package lists are missing or old, so make some of our own.
  mkdir -p lists/partial cache
  apt+=(-o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch/cache")
  "${apt[@]}" update
  "${apt[@]}" download prometheus
fi
dpkg -x prometheus_*.deb root
if [ ! -e root/usr/bin/promtool ]; then  # Newer releases package it apart.
  "${apt[@]}" download promtool
  dpkg -x promtool_*.deb root
fi
mv root/usr/bin/promtool root/usr/bin/prometheus "$target"
