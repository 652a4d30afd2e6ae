# shellcheck shell=bash
# Installation helpers for the other scripts. Only paths go to stdout.

# Not under $HOME: started by root, Postgres runs as nobody, who cannot read root's home.
cache=${OUTBOX_CACHE:-/var/tmp/outbox-cdc-$(id -u)}

fail() {
  echo "$(basename "$0"): $*" >&2
  exit 1
}

make_cache() {
  (umask 022 && mkdir -p "$cache")
  [ -O "$cache" ] || fail "$cache belongs to another user; set OUTBOX_CACHE to a directory of your own"
}

# conda_install NAME PACKAGE... installs once into the cache and prints the bin directory.
conda_install() {
  local prefix=$cache/$1
  shift
  make_cache
  if [ "$(cat "$prefix/.packages" 2>/dev/null)" != "$*" ]; then
    command -v micromamba >/dev/null || fail "install micromamba, which fetches $* from conda-forge"
    echo "Installing $* into $prefix" >&2
    rm -rf "$prefix"
    (umask 022 && micromamba create -qy -p "$prefix" --override-channels -c conda-forge "$@" >&2) ||
      fail "could not install $*"
    echo "$*" >"$prefix/.packages"
  fi
  echo "$prefix/bin"
}

# need_build_tools installs what the build needs: the system's OpenSSL to link against, and make for jemalloc.
need_build_tools() {
  pkg-config --exists openssl 2>/dev/null || debian_install libssl-dev pkg-config
  command -v make >/dev/null || debian_install make
}

# debian_install PACKAGE... installs without starting the packages' system services.
debian_install() (
  local as_root=()
  command -v apt-get >/dev/null || fail "install $* with your system's package manager"
  if [ "$(id -u)" -ne 0 ]; then
    sudo -n true 2>/dev/null || fail "run 'sudo apt-get install $*'"
    as_root=(sudo)
  fi
  if [ ! -e /usr/sbin/policy-rc.d ]; then
    printf '#!/bin/sh\nexit 101\n' | "${as_root[@]}" install -m 755 /dev/stdin /usr/sbin/policy-rc.d
    trap '"${as_root[@]}" rm -f /usr/sbin/policy-rc.d' EXIT
  fi
  "${as_root[@]}" apt-get update -qq >&2
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >&2
)
