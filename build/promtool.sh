#!/bin/sh
# Prints the path of promtool. If there is none, unpacks Debian's into a cache outside
# the clone: installing its package would also start a Prometheus server.
set -eu
command -v promtool && exit
cache=${KEEL_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/keel}
if [ ! -x "$cache/promtool" ]; then
  mkdir -p "$cache"
  work=$(mktemp -d "$cache/promtool.XXXXXX")
  trap 'rm -rf "$work"' EXIT
  # Some releases give it a package of its own.
  package=prometheus
  ! apt-cache show promtool 2>/dev/null | grep -q '^Package:' || package=promtool
  (cd "$work" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download $package && dpkg -x ./*.deb .) >&2
  mv "$work/usr/bin/promtool" "$cache/promtool"
fi
echo "$cache/promtool"
