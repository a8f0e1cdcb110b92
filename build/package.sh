#!/bin/sh
# package.sh RELEASE STAGE OUTDIR
# Packs the tree that "make install" has put in STAGE as a deb, an rpm and a tar.
set -eu
release=$1 stage=$2 out=$3
build=$(cd "$(dirname "$0")" && pwd)

# The programs are linked statically with Go's runtime and with modules whose licences must go with them.
licences=$stage/share/doc/keel/licences
install -D -m 644 "$($GO env GOROOT)/LICENSE" "$licences/go/LICENSE" ||
  echo "package.sh: this Go keeps its licence elsewhere; add it before distributing" >&2
$GO list -deps -f '{{with .Module}}{{if not .Main}}{{.Path}} {{.Dir}}{{end}}{{end}}' ./cmd/keel ./plugin/lib | sort -u |
  while read -r module dir; do
    find "$dir" -maxdepth 2 -type f \( -ipath "$dir/licen[cs]e*" -o -iname 'copying*' -o -iname 'notice*' \) \
      -exec install -D -m 644 -t "$licences/$module" {} +
  done

KEEL_VERSION=$("$build/package-version.sh" "$release")
KEEL_ARCH=$($GO env GOARCH)
KEEL_GLIBC=$(readelf -V "$stage"/bin/* "$stage"/lib/* | sed -nE 's/.*Name: GLIBC_([0-9.]+).*/\1/p' | sort -V | tail -1)
export KEEL_VERSION KEEL_ARCH KEEL_GLIBC

rm -rf "$out"
mkdir -p "$out"
cd "$stage"
cp "$build/ldconfig.sh" .
for format in deb rpm; do
  # nfpm itself runs here, whatever the packages are built for.
  env -u GOARCH -u CC CGO_ENABLED=0 $NFPM package --config "$build/nfpm.yaml" --packager $format --target "$out"
done
name=keel-$KEEL_VERSION-linux-$KEEL_ARCH
tar --create --gzip --file "$out/$name.tar.gz" --owner 0 --group 0 --sort name --transform "s,^,$name/," bin lib share
echo "created $out/$name.tar.gz; all three need glibc $KEEL_GLIBC or later"
