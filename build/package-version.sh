#!/bin/sh
# package-version.sh RELEASE
# Prints the version under which dpkg and rpm know a release. It starts with a digit, has no
# hyphen, and sorts in the order in which the releases were made.
set -eu
case $1 in
v[0-9]*.* | [0-9]*.*) version=${1#v} ;;
*)
  # A hash has no order, so an untagged build goes by the time of its commit, and within one second by
  # the number of commits. It sorts before any release. Outside a clone, the time is that of the build.
  committed=$(TZ=UTC0 git log -1 --format=%cd --date=format-local:%Y%m%d%H%M%S 2>/dev/null || date -u +%Y%m%d%H%M%S)
  version=0.0.0.$committed.$(git rev-list --count HEAD 2>/dev/null || echo 0)+$1
  ;;
esac
echo "$version" | sed -E 's/-(alpha|beta|rc)/~\1/; s/[^A-Za-z0-9.~]/+/g'
