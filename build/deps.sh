#!/bin/sh
# Makes <infiniband/verbs.h> available to the build. If the system lacks it,
# unpacks the distribution's libibverbs-dev into build/deps/include. Needs no
# root and no package lists, and changes nothing outside the clone.
set -eu
deps=$(cd "$(dirname "$0")" && pwd)/deps

have_headers() {
  echo '#include <infiniband/verbs.h>' | ${CC:-gcc} -I"$deps/include" -fsyntax-only -x c - 2>/dev/null
}

fail() {
  echo "deps.sh: $1" >&2
  echo "Install the verbs headers (libibverbs-dev or rdma-core-devel) and run make again." >&2
  exit 1
}

have_headers && exit 0
command -v apt-get >/dev/null || fail "<infiniband/verbs.h> is missing, and there is no apt-get to fetch it"

echo "Fetching the verbs headers into build/deps/include" >&2
mkdir -p "$deps/include"
work=$(mktemp -d "$deps/apt.XXXXXX")
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/lists/partial" "$work/cache/archives/partial"
# The system's hooks would act on the system's cache, which is not in use here.
cat >"$work/apt.conf" <<CONF
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
Dir::State::Lists "$work/lists";
Dir::Cache "$work/cache";
Acquire::Languages "none";
Acquire::Retries "3";
APT::Sandbox::User "$(id -un 2>/dev/null || echo root)";
CONF
cd "$work"
# One broken third-party source fails the update but leaves the other lists usable.
apt-get -qq -c apt.conf update || echo "deps.sh: some package lists could not be fetched" >&2
apt-get -qq -c apt.conf download libibverbs-dev || fail "libibverbs-dev could not be downloaded"
dpkg -x libibverbs-dev_*.deb unpacked
cp -R unpacked/usr/include/. "$deps/include"
have_headers || fail "the fetched <infiniband/verbs.h> does not compile with ${CC:-gcc}"
