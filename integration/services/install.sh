# shellcheck shell=bash
# Finds programs on PATH, or installs them into a cache folder.

# Outside the home folder, because PostgreSQL runs as another user when root starts it.
home=${ONCEWARD_SERVICES_HOME:-${TMPDIR:-/tmp}/onceward-$(id -u)}
mkdir -p "$home"
chmod 755 "$home"

# With ONCEWARD_VERSIONS=oldest, the servers are the oldest that the manual names, and MariaDB stands for MySQL.
versions=${ONCEWARD_VERSIONS:-latest}
# shellcheck disable=SC2034 # For the scripts that source this one.
case $versions in
  oldest) kafka_version=3.7.2 rabbitmq_version=3.13 nats_version=2.10.29 ;;
  *) kafka_version=4.4.0 rabbitmq_version=4 nats_version=2.15.3 ;;
esac

fail() {
  echo "error: $*" >&2
  exit 1
}

# provide PACKAGE PROGRAM...: puts the programs on PATH, from conda-forge unless all are there.
provide() {
  local package=$1 prefix=$home/programs/${1%%[=<>]*} program missing=
  shift
  for program in "$@"; do
    "$program" --version >/dev/null 2>&1 </dev/null || missing=$program
  done
  [ -n "$missing" ] || return 0
  install_package "$package" "$prefix"
}

# install_package PACKAGE PREFIX [NEEDED...]: installs once, then puts the package's programs on PATH.
install_package() {
  if [ ! -e "$2/.installed" ]; then
    command -v micromamba >/dev/null ||
      fail "installing $1 needs micromamba: https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"
    echo "installing $1" >&2
    rm -rf "$2"
    (umask 022 && micromamba create -q -y -p "$2" --override-channels -c conda-forge "$1" "${@:3}" >&2)
    touch "$2/.installed"
  fi
  PATH=$2/bin:$PATH
}

# install_jars POM FOLDER [OPTION]: fetches the jars that a pom lists, once.
install_jars() {
  [ ! -e "$2/.installed" ] || return 0
  command -v mvn >/dev/null ||
    fail "fetching the jars in $1 needs Maven and Java 17: https://maven.apache.org/install.html"
  echo "installing the jars in $(basename "$1")" >&2
  mkdir -p "$2"
  cp "$1" "$2/pom.xml"
  mvn -q -B -f "$2/pom.xml" dependency:copy-dependencies -DoutputDirectory="$2/lib" ${3:+"$3"} >&2
  touch "$2/.installed"
}

# install_go PACKAGE@VERSION FOLDER: builds a program once, then puts it on PATH.
install_go() {
  if [ ! -e "$2/.installed" ]; then
    command -v go >/dev/null || fail "building $1 needs Go: https://go.dev/doc/install"
    echo "installing $1" >&2
    GOBIN=$2 go install "$1" >&2
    touch "$2/.installed"
  fi
  PATH=$2:$PATH
}

provide_nats() { install_go "github.com/nats-io/nats-server/v2@v$nats_version" "$home/programs/nats-$nats_version"; }

provide_postgres() {
  case $versions in
    oldest) install_package postgresql=12 "$home/programs/postgresql-12" tzdata ;;
    *) provide 'postgresql>=15' initdb postgres pg_isready ;;
  esac
}

provide_redis() {
  case $versions in
    oldest) install_package redis-server=7.0 "$home/programs/redis-7.0" ;;
    *) provide 'redis-server>=7' redis-server redis-cli ;;
  esac
}

# provide_python NAME REQUIREMENTS: puts an environment with the packages in that file on PATH, made once.
provide_python() {
  local dir=$home/programs/$1
  if ! cmp --silent "$2" "$dir/.installed"; then
    echo "installing the Python packages of $(basename "$dir")" >&2
    python3 -m venv --clear "$dir" >&2 || fail "that needs Python 3.10 or later, with its venv module"
    "$dir/bin/pip" install --quiet --disable-pip-version-check --requirement "$2" >&2
    cp "$2" "$dir/.installed"
  fi
  PATH=$dir/bin:$PATH
}

# unpack_debian FOLDER PACKAGE...: unpacks those that exist, once. It needs no root and starts no service.
unpack_debian() {
  local dir=$1 package
  shift
  [ ! -e "$dir/.installed" ] || return 0
  command -v apt-get >/dev/null || fail "put $1 on PATH; it can be installed here only on Debian or Ubuntu"
  echo "installing $1" >&2
  mkdir -p "$dir/lists/partial" "$dir/cache"
  (
    umask 022
    cd "$dir" || exit
    local apt=(-qq -o "Dir::State::Lists=$dir/lists" -o "Dir::Cache=$dir/cache" -o "APT::Sandbox::User=$(id -un)")
    apt-get "${apt[@]}" update
    for package in "$@"; do
      # Releases cut and name the others differently.
      apt-get "${apt[@]}" download "$package" 2>/dev/null || [ "$package" != "$1" ]
    done
    for package in *.deb; do dpkg-deb --extract "$package" .; done
    touch .installed
  ) >&2
}

provide_mariadb() {
  local dir=$home/programs/mariadb
  unpack_debian "$dir" mariadb-server-core mariadb-server mariadb-client-core libaio1 libaio1t64 \
    liburing2 libpmem1 libndctl6 libdaxctl1 libkmod2 libnuma1
  PATH=$dir/usr/bin:$dir/usr/sbin:$PATH
  LD_LIBRARY_PATH=$dir/usr/lib/$(uname -m)-linux-gnu
  export LD_LIBRARY_PATH
}

# Debian's build, since conda-forge's has no promtool.
provide_prometheus() {
  ! { command -v prometheus && command -v promtool; } >/dev/null || return 0
  unpack_debian "$home/programs/prometheus" prometheus promtool
  PATH=$home/programs/prometheus/usr/bin:$PATH
}

# Debian's build unless one is on PATH, behind a launcher, since it refuses to run as root.
provide_pgbouncer() {
  local dir=$home/programs/pgbouncer program as_user=
  if ! program=$(command -v pgbouncer); then
    unpack_debian "$dir" pgbouncer libc-ares2 libcares2 libevent-2.1-7 libevent-2.1-7t64
    program=$dir/usr/sbin/pgbouncer
  fi
  [ "$(id -u)" != 0 ] || as_user='--user nobody'
  mkdir -p "$dir/bin"
  cat >"$dir/launcher" <<LAUNCHER
#!/bin/sh
LD_LIBRARY_PATH=$dir/usr/lib/$(uname -m)-linux-gnu exec $program $as_user "\$@"
LAUNCHER
  chmod 755 "$dir/launcher"
  # Moved into place, since another test may be running it.
  mv "$dir/launcher" "$dir/bin/pgbouncer"
  PATH=$dir/bin:$PATH
}
